"""Keeps the evidence of each slash, in the form that `node.proof.evidence` replays."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path

from node.errors import Unavailable
from node.proof.evidence import Charge, Evidence
from node.protocol.assignments import Assignments
from node.protocol.envelope import RunKey, Signed
from node.protocol.fields import encode
from node.protocol.run import Run, Thresholds, recipe_of
from node.runtime.files import export_folder, write_atomically
from node.transfer.blobs import Blobs
from node.transfer.checkpoints import Checkpoints
from trainer.pool.member import Member
from trainer.rollouts.review import Strike

log = logging.getLogger(__name__)


class Archive:
    """Beside the files lie up to `keep` of the checkpoints that they need, named by manifest."""

    def __init__(
        self,
        folder: Path,
        keep: int,
        run: Signed[Run],
        key: RunKey,
        thresholds: Thresholds,
        blobs: Blobs,
        checkpoints: Checkpoints,
        on_kept: Callable[[Member, Path], None],
    ) -> None:
        self.slashes: asyncio.Queue[Strike] = asyncio.Queue()
        self._folder = folder
        self._keep = keep
        self._run = run
        self._key = key
        self._thresholds = thresholds
        self._blobs = blobs
        self._checkpoints = checkpoints
        self._on_kept = on_kept

    async def run(self) -> None:
        while True:
            slash = await self.slashes.get()
            path = self._folder / f"{slash.member.invite.key}.evidence"
            try:
                self._folder.mkdir(exist_ok=True)
                await asyncio.to_thread(write_atomically, path, encode(await self._gather(slash)))
                await self._keep_checkpoint(slash.submission.record.body.manifest)
            except (OSError, Unavailable) as error:
                log.warning("could not keep all the evidence for %s: %s", path, error)
            self._on_kept(slash.member, path)
            self.slashes.task_done()

    async def _gather(self, slash: Strike) -> Evidence:
        run, submission, report = self._run, slash.submission.record, slash.report
        manifest = await self._blobs.manifest(submission.body.manifest)
        invite = slash.submission.invite
        pages: dict[str, bytes] = {}

        async def fetch(digest: str, size: int) -> bytes:
            return pages.setdefault(digest, await self._blobs.get(digest, size))

        body = submission.body
        await Assignments(run.digest, recipe_of(run), fetch).of(invite, body.step, body.slots)
        accused, reason = slash.member.invite.key, slash.member.slashed or ""
        charge = Charge(accused, reason, submission.digest, invite, self._thresholds)
        return Evidence(
            run.raw,
            self._key.sign(charge).raw,
            manifest.raw,
            submission.raw,
            slash.submission.parquet,
            tuple(pages.values()),
            *((report.job.raw, report.verdict.raw) if report else ()),
        )

    async def _keep_checkpoint(self, manifest: str) -> None:
        kept = [path.name for path in self._folder.glob("[!.]*") if path.is_dir()]
        if manifest not in kept and len(kept) < self._keep:
            async with self._checkpoints.use(manifest) as source:
                await asyncio.to_thread(export_folder, source, self._folder / manifest)
