"""`intellect-node fetch`: one checkpoint from a run's peers, as a Hugging Face folder."""

import asyncio
import logging
import time
from dataclasses import dataclass, field
from pathlib import Path

from node.errors import GaveUp, Refused, Unavailable, UserError
from node.network import Network, open_network
from node.protocol.envelope import Signed
from node.protocol.fields import short
from node.protocol.manifest import Manifest
from node.protocol.run import Head, Run
from node.protocol.tickets import Ticket
from node.roles.discovery import Wanted, find_swarm
from node.roles.joining import JoinCredentials
from node.roles.membership import join_pool
from node.runtime.folders import copy_files, replacing
from node.runtime.portable import make_portable, signed_hash, signed_names
from node.runtime.progress import Report
from node.runtime.status import Activity, Status
from node.settings import Settings
from node.swarm import Swarm
from node.transfer.catalog import Catalog
from node.transfer.checkpoints import Checkpoints
from node.transfer.local_model import BaseModelOptions

# After its own download, it serves the peers that are still asking, but not for ever.
_QUIET_SECONDS = 0.2
_LONGEST_LINGER_SECONDS = 20.0

log = logging.getLogger(__name__)


@dataclass
class Fetch:
    """One fetch, of this `step` or else of the newest.

    It gives up after `patience` seconds without progress.
    """

    run_id: str
    step: int | None
    out: Path
    patience: float
    report: Report
    base: BaseModelOptions
    ticket: Ticket | None = None
    result: dict[str, object] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._last_progress = time.monotonic()
        self._said: Activity | None = None
        self._done: dict[str, int] = {}

    async def run(self, settings: Settings) -> None:
        async with open_network(settings) as network:
            await network.join(self._waiting)
            swarm = await self._find(network)
            run = swarm.run
            await asyncio.to_thread(_check_replaceable, self.out, swarm.catalog)
            # The version that is kept makes the next fetch a delta.
            checkpoints = swarm.new_checkpoints(spare=1, report=self._progress, base=self.base)
            async with network.serve(swarm, roles=()):
                if run.body.members_only or (swarm.heads.signed and not swarm.heads.is_public):
                    await self._become_member(network, swarm, checkpoints)
                manifest = await self._bring(swarm, checkpoints)
                await network.uploads.until_quiet(_QUIET_SECONDS, _LONGEST_LINGER_SECONDS)
        self.result = {
            "run": run.digest,
            "step": manifest.body.step,
            "manifest": manifest.digest,
            "out": str(self.out),
            "size": manifest.body.size,
            "received": network.client.received,
            "sent": network.uploads.sent,
        }

    async def _find(self, network: Network) -> Swarm:
        wanted = Wanted.by_id(self.run_id, self.ticket)
        credentials = JoinCredentials("fetch", self.ticket)
        try:
            return await find_swarm(network, wanted, credentials, self._waiting)
        except Refused as refusal:
            raise GaveUp(f"the run's owner has put this key out: {refusal.detail}") from refusal

    async def _bring(self, swarm: Swarm, checkpoints: Checkpoints) -> Signed[Manifest]:
        manifest = None
        while True:
            try:
                if manifest is None or self.step is None:
                    manifest = await self._choose(swarm, checkpoints)
                async with checkpoints.use(manifest.digest) as folder:
                    await asyncio.to_thread(_check_replaceable, self.out, swarm.catalog)
                    await asyncio.to_thread(_export, folder, self.out, swarm.run.body)
                await checkpoints.prune(keep_snapshot=False)
                return manifest
            except Unavailable as error:
                if manifest and manifest.body.step < swarm.heads.current.snapshot.step:
                    self._too_old(swarm.heads.current)
                self._waiting(Activity("stuck", f"waiting for peers: {error}"))
                swarm.peers.seek_more()
                await asyncio.sleep(1.0)
            except Refused as refusal:
                raise GaveUp(f"the run's owner published a bad checkpoint: {refusal}") from refusal

    async def _choose(self, swarm: Swarm, checkpoints: Checkpoints) -> Signed[Manifest]:
        heads = swarm.heads
        wanted = self.step or 0
        while not heads.signed or heads.current.newest.step < wanted:
            if heads.has_finished:
                raise UserError(
                    f"the run finished at step {heads.current.newest.step}, before {wanted}"
                )
            if swarm.peers.any_answers():
                self._last_progress = time.monotonic()  # Waiting for the owner is no failure.
                self._waiting(Activity("waiting", f"waiting for step {wanted} to be published"))
            else:
                self._waiting(
                    Activity("stuck", f"waiting for a peer of run {short(self.run_id)} to answer")
                )
            await heads.after(heads.sequence, 0.5)
        if self.step is None:
            await swarm.exchange.canvass()
            return await swarm.blobs.manifest(heads.current.newest.manifest)
        oldest, *later = await checkpoints.lineage(heads.current.newest.manifest, wanted)
        if oldest.body.step > wanted and oldest.body.parent:
            self._too_old(swarm.heads.current)
        if oldest.body.step != wanted:
            near = " and ".join(str(each.body.step) for each in [oldest, *later][:2])
            raise UserError(f"step {wanted} was never published; the nearest: {near}")
        return oldest

    async def _become_member(
        self, network: Network, swarm: Swarm, checkpoints: Checkpoints
    ) -> None:
        status = Status(network.home.key.public, "fetch")
        _, member = join_pool(network, swarm, checkpoints, status)
        try:
            async with asyncio.timeout(self.patience):
                await member.beat()
        except TimeoutError:
            raise GaveUp(f"this run is for members only; {status.activity}") from None

    def _too_old(self, head: Head) -> None:
        if self.step is not None:
            oldest, newest = head.snapshot.step, head.newest.step
            raise UserError(
                f"peers no longer keep step {self.step}; they have {oldest} to {newest}"
            )

    def _progress(self, what: str, done: int, total: int) -> None:
        if done > self._done.get(what, 0):
            self._done[what] = done
            self._last_progress = time.monotonic()
        self.report(what, done, total)

    def _waiting(self, why: Activity) -> None:
        if time.monotonic() - self._last_progress > self.patience:
            raise GaveUp(f"gave up after {self.patience:g} s {why.text}; the same command resumes")
        if why != self._said:
            log.info("%s", why.text)
            self._said = why


def _export(checkpoint: Path, out: Path, run: Run) -> None:
    """What `publish` serves is another program's, and comes byte for byte."""
    with replacing(out) as draft:
        copy_files(checkpoint, draft)
        if run.recipe:
            make_portable(draft)


def _check_replaceable(out: Path, catalog: Catalog) -> None:
    """Only an unchanged checkpoint of this run may be replaced, so that nothing is lost."""
    names = signed_names(out) if out.exists() else None
    if not names:
        return
    versions = [
        {file.name: file.sha256 for file in manifest.body.files}
        for manifest in list(catalog.manifests.values())
        if names == {file.name for file in manifest.body.files}
    ]
    if not versions or {name: signed_hash(out / name) for name in names} not in versions:
        raise UserError(f"{out} holds other files than a recent fetch of this run; move them away")
