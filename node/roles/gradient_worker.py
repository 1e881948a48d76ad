"""What makes a certified node train too: ask for a job, take its gradient, and send that back."""

import asyncio
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

from node.compute.gradient_files import GradientFiles
from node.errors import Refused, Unavailable, UserError
from node.model.gradient import Gradient, Vector
from node.net.heads import Heads
from node.net.rpc import RpcClient
from node.protocol.envelope import Signed
from node.protocol.fields import MAX_SENTENCE, digest_of
from node.protocol.gradients import (
    FAULTY,
    GradientJob,
    GradientPiece,
    GradientRequest,
    WeightedSample,
    WeightsRequest,
)
from node.roles.interfaces import ActivityLine, GradientMaker, PolicyFolders
from node.runtime.child import CannotStart, ChildFailed
from node.runtime.status import Activity
from node.wording import counted

# After about this many tokens, it looks whether the job is still wanted.
_TOKENS_AT_ONCE = 16384
_PAUSE_SECONDS = 1.0
_FAULTY_PAUSE_SECONDS = 30.0

log = logging.getLogger(__name__)


class GradientWorker:
    """Does one gradient job after another for as long as it runs.

    It holds the device by `claim`, and only while it computes. Transfers run beside other jobs.
    """

    def __init__(
        self,
        caller: RpcClient,
        status: ActivityLine,
        heads: Heads,
        checkpoints: PolicyFolders,
        files: GradientFiles,
        device: GradientMaker,
        claim: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._caller = caller
        self._status = status
        self._heads = heads
        self._checkpoints = checkpoints
        self._files = files
        self._device = device
        self._claim = claim
        # Why the last job failed, for the owner, and the last cause that the log has.
        self._failure = ""
        self._told = ""
        self._reference: Vector | None = None
        self._reference_digests: tuple[str, ...] = ()

    async def run(self) -> None:
        await self._heads.first()
        while True:
            try:
                await self._take_job()
            except Unavailable as error:
                log.info("gave up a gradient job: %s", error)
                await asyncio.sleep(_PAUSE_SECONDS)
            except Refused as refusal:
                if refusal.reason == FAULTY:
                    self._tell(f"the owner gives this node no more gradient jobs: {refusal.detail}")
                    await asyncio.sleep(_FAULTY_PAUSE_SECONDS)
                elif refusal.reason != "stale":
                    await asyncio.sleep(_PAUSE_SECONDS)

    async def _take_job(self) -> None:
        caller = self._caller
        if not self._checkpoints.whole():  # The first download is long, and would look slow.
            async with self._checkpoints.use(self._heads.current.newest.manifest):
                pass
        request = GradientRequest(caller.next_sequence(), self._failure[:MAX_SENTENCE])
        self._failure = ""
        reply = await caller.call(caller.sign(request), GradientJob)
        job = reply.get(GradientJob)
        if job is None:
            return
        samples = await asyncio.to_thread(self._files.read_samples, reply.files[0])
        try:
            made = await self._compute(job.body, samples)
        except CannotStart:
            raise
        except (ChildFailed, UserError) as error:
            self._failure = str(error)
            self._tell(f"could not do a gradient job: {error}")
            return
        if made:
            await self._send(job, *made)

    async def _compute(
        self, job: GradientJob, samples: Sequence[WeightedSample]
    ) -> tuple[Gradient, float] | None:
        """The gradient and the seconds that it took, or None if its step has ended without it."""
        weights, first_weights = (
            await self._fetch(job.weights),
            await self._fetch(job.first_weights),
        )
        if job.reference != self._reference_digests:  # It is the same for the whole run.
            self._reference = await self._fetch(job.reference)
            self._reference_digests = job.reference
        vectors = (weights, first_weights, self._reference)
        what = "an audit" if job.is_audit else f"step {job.policy.step + 1}"
        seconds = 0.0
        async with self._checkpoints.use(job.policy.manifest) as folder:
            self._status.doing(
                Activity("working", f"training on {counted(len(samples), 'sample')} for {what}")
            )
            try:
                with self._claim():
                    await asyncio.to_thread(self._device.begin, folder, job, *vectors)
                    for some in _in_parts(samples):
                        if self._heads.current.newest.step > job.policy.step and not job.is_audit:
                            return None
                        seconds += await asyncio.to_thread(self._device.add, some)
                    return await asyncio.to_thread(self._device.take), seconds
            finally:
                self._status.doing(Activity("waiting", "waiting for a gradient job"))

    async def _fetch(self, digests: Sequence[str]) -> Vector | None:
        if not digests:
            return None
        pieces: list[bytes] = []
        for digest in digests:
            pieces += (await self._caller.call(self._caller.sign(WeightsRequest(digest)))).files
        return await asyncio.to_thread(self._files.read_vector, pieces)

    async def _send(self, job: Signed[GradientJob], gradient: Gradient, seconds: float) -> None:
        """The owner refuses the next piece of a gradient that it no longer wants."""
        files = await asyncio.to_thread(self._files.write_vector, gradient.values)
        for number, file in enumerate(files):
            piece = GradientPiece(job.digest, number, digest_of(file), seconds, gradient.sums)
            await self._caller.call(self._caller.sign(piece), file=file)

    def _tell(self, trouble: str) -> None:
        if trouble != self._told:
            log.warning("%s", trouble)
        self._told = trouble


def _in_parts(samples: Sequence[WeightedSample]) -> Iterator[list[WeightedSample]]:
    """A group is not split, since its samples share their prompt's work."""
    part: list[WeightedSample] = []
    for _, group in itertools.groupby(samples, key=lambda each: each.prompt):
        if sum(each.length for each in part) >= _TOKENS_AT_ONCE:
            yield part
            part = []
        part += group
    yield part
