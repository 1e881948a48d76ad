"""Keeps the evidence of each slash, in the form that `node.proof.evidence` replays."""

import asyncio
import logging
from pathlib import Path

from node.errors import Unavailable
from node.proof.evidence import Charge, Evidence
from node.protocol.assignments import Assignments
from node.protocol.envelope import Key
from node.protocol.fields import encode
from node.runtime.files import export_folder, write_atomically
from node.transfer.blobs import Swarm
from node.transfer.checkpoints import Checkpoints
from trainer.metrics.events import Events
from trainer.rollouts.intake import Intake
from trainer.rollouts.review import Slash

log = logging.getLogger(__name__)


class Archive:
    """Beside the files lie up to `keep` of the checkpoints that they need, named by manifest."""

    def __init__(
        self,
        folder: Path,
        keep: int,
        swarm: Swarm,
        key: Key,
        intake: Intake,
        checkpoints: Checkpoints,
        events: Events,
    ) -> None:
        self.slashes: asyncio.Queue[Slash] = asyncio.Queue()
        self._folder = folder
        self._keep = keep
        self._swarm = swarm
        self._key = key
        self._intake = intake
        self._checkpoints = checkpoints
        self._events = events

    async def run(self) -> None:
        while True:
            slash = await self.slashes.get()
            path = self._folder / f"{slash.member.invite.key}.evidence"
            try:
                self._folder.mkdir(exist_ok=True)
                await asyncio.to_thread(write_atomically, path, encode(await self._gather(slash)))
                await self._keep_checkpoint(slash.arrival.submission.body.manifest)
            except (OSError, Unavailable) as error:
                log.warning("could not keep all the evidence for %s: %s", path, error)
            self._events.slashed(slash.member, path)
            self.slashes.task_done()

    async def _gather(self, slash: Slash) -> Evidence:
        swarm, submission, report = self._swarm, slash.arrival.submission, slash.report
        manifest = await swarm.manifest(submission.body.manifest)
        invite = slash.arrival.invite
        pages: dict[str, bytes] = {}

        async def fetch(digest: str, size: int) -> bytes:
            return pages.setdefault(digest, await swarm.blob(digest, size))

        body = submission.body
        await Assignments(swarm.id, swarm.recipe, fetch).of(invite, body.step, body.slots)
        accused, reason = slash.member.invite.key, slash.member.slashed or ""
        charge = Charge(accused, reason, submission.digest, invite, self._intake.review.thresholds)
        return Evidence(
            swarm.run.raw,
            self._key.sign(charge, swarm.id).raw,
            manifest.raw,
            submission.raw,
            slash.arrival.parquet,
            tuple(pages.values()),
            *((report.job.raw, report.verdict.raw) if report else ()),
        )

    async def _keep_checkpoint(self, manifest: str) -> None:
        kept = [path.name for path in self._folder.glob("[!.]*") if path.is_dir()]
        if manifest not in kept and len(kept) < self._keep:
            async with self._checkpoints.use(manifest) as source:
                await asyncio.to_thread(export_folder, source, self._folder / manifest)
