"""Keeps the evidence of each slash, in the form that `node.proof.evidence` replays.

KEY.evidence       a key's latest slash
KEY.1.evidence     its first, if it was pardoned and slashed again, and so on
MANIFEST/          a checkpoint that a slash needs
earlier/MANIFEST/  one that only the strikes before a slash need
.strikes/          the strikes that have slashed nobody so far, and their checkpoints
"""

import asyncio
import logging
import shutil
from collections.abc import Callable, Iterable, Sequence
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from node import commands
from node.proof.evidence import (
    EARLIER_FOLDER,
    MAX_EARLIER_STRIKES,
    MAX_EVIDENCE_SIZE,
    Accusation,
    Evidence,
)
from node.protocol.assignments import Assignments
from node.protocol.envelope import RunKey, Signed
from node.protocol.fields import encode, short
from node.protocol.findings import FEWEST_MARGINAL
from node.protocol.run import Run, recipe_of
from node.protocol.thresholds import Thresholds
from node.runtime.files import write_atomically
from node.runtime.folders import link_folder
from node.transfer.blobs import Blobs
from node.transfer.checkpoints import Checkpoints
from trainer.pool.membership.member import Member
from trainer.pool.slashing import Strike
from trainer.state.strikes import ANY_DIGEST, DraftEvidence, StrikeFiles, tolerating

# For all earlier strikes together: enough for a slash whose every group had another policy.
_EARLIER_CHECKPOINTS = FEWEST_MARGINAL - 1
# New keys are free, so a public run can be made to slash without end.
_FEWEST_CHECKPOINTS = 3
_DISK_SHARE = 0.1

log = logging.getLogger(__name__)


class EvidenceStore:
    """Writes the evidence of each slash to a folder.

    `strikes` takes every strike, and `on_kept` hears of those that slash.
    It keeps up to `keep` checkpoints for slashes and, unless that is 0, a few for earlier strikes.
    With None it keeps as many as a share of the disk holds.
    """

    def __init__(
        self,
        folder: Path,
        keep: int | None,
        run: Signed[Run],
        key: RunKey,
        thresholds: Callable[[], Thresholds],
        blobs: Blobs,
        checkpoints: Checkpoints,
        on_kept: Callable[[Member, Path], None],
    ) -> None:
        self.strikes: asyncio.Queue[Strike] = asyncio.Queue()
        self._folder = folder
        self._earlier = folder / EARLIER_FOLDER
        self._strikes = StrikeFiles(folder / ".strikes")
        self._keep = keep
        self._run = run
        self._key = key
        self._thresholds = thresholds
        self._blobs = blobs
        self._checkpoints = checkpoints
        self._on_kept = on_kept

    async def run(self) -> None:
        while True:
            strike = await self.strikes.get()
            key = strike.member.invite.key
            path = self._folder / f"{key}.evidence"
            with tolerating(f"keep all the evidence against {short(key)}"):
                if strike.is_first:
                    await asyncio.to_thread(self._strikes.clear, key)
                if strike.slashes:
                    await self._keep_slash(strike, path)
                else:
                    await self._keep_strike(strike)
            with tolerating("keep the checkpoints of strikes"):
                await self._hold_checkpoints(strike.submission.manifest)
            if strike.slashes:
                self._on_kept(strike.member, path)
            self.strikes.task_done()

    async def _keep_strike(self, strike: Strike) -> None:
        manifest, draft = strike.submission.manifest, await self._gather(strike)
        await asyncio.to_thread(self._strikes.add, strike.member, manifest, draft)

    async def _keep_slash(self, slash: Strike, path: Path) -> None:
        key, manifest = slash.member.invite.key, slash.submission.manifest
        await asyncio.to_thread(self._write, await self._gather(slash), path)
        earlier = [each.manifest for each in self._strikes.of(key)]
        await asyncio.to_thread(self._strikes.clear, key)
        if await asyncio.to_thread(self._has_room):
            with tolerating(f"keep the checkpoint {short(manifest)}"):
                await self._copy(manifest, self._folder)
        for each in earlier:
            if self._room_for_earlier() and self._is_at_hand(each):
                await self._copy(each, self._earlier)

    def _has_room(self) -> bool:
        kept = _checkpoints_in(self._folder)
        if self._keep is not None:
            return len(kept) < self._keep
        if len(kept) < _FEWEST_CHECKPOINTS:
            return True
        # The policies of a LoRA run are links to the same base, which takes its room only once.
        files = [path.stat() for each in kept for path in (self._folder / each).iterdir()]
        used = sum({each.st_ino: each.st_size for each in files}.values())
        with_another = used + used / len(kept)
        return with_another <= _DISK_SHARE * (used + shutil.disk_usage(self._folder).free)

    async def _gather(self, strike: Strike) -> DraftEvidence:
        reason, accused = strike.member.slashed or "", strike.member.invite.key
        run, submission, report = self._run, strike.submission.record, strike.report
        manifest = await self._blobs.manifest(submission.body.manifest)
        invite = strike.submission.invite
        pages: dict[str, bytes] = {}

        async def fetch(digest: str, size: int) -> bytes:
            return pages.setdefault(digest, await self._blobs.get(digest, size))

        body = submission.body
        assignments = Assignments(run.digest, recipe_of(run), fetch, self._blobs.manifest)
        await assignments.of(invite, body.step, body.slots, body.manifest)
        evidence = Evidence(
            run=b"",
            accusation=b"",
            manifest=manifest.raw,
            submission=submission.raw,
            parquet=strike.submission.parquet,
            tasks=tuple(pages.values()),
            job=report.job.raw if report else None,
            verdict=report.verdict.raw if report else None,
        )
        return DraftEvidence(
            Accusation(accused, reason, submission.digest, invite, self._thresholds()), evidence
        )

    def _write(self, slash: DraftEvidence, path: Path) -> None:
        data = encode(self._bundle(slash, self._strikes.drafts(slash.accusation.accused)))
        self._folder.mkdir(exist_ok=True)
        if path.exists():
            names = (path.with_suffix(f".{number}.evidence") for number in count(1))
            path.rename(next(name for name in names if not name.exists()))
        write_atomically(path, data)

    def _bundle(self, slash: DraftEvidence, earlier: Iterable[DraftEvidence]) -> Evidence:
        """With as many of the earlier strikes, which come newest first, as a file may hold."""

        def signed(draft: DraftEvidence) -> Evidence:
            accusation = self._key.sign(replace(draft.accusation, reason=slash.accusation.reason))
            return replace(draft.evidence, accusation=accusation.raw)

        whole = replace(signed(slash), run=self._run.raw)
        # A longer list takes two more bytes to announce.
        pages, room = set(whole.tasks), MAX_EVIDENCE_SIZE - len(encode(whole)) - 2
        for draft in earlier:
            new = tuple(page for page in draft.evidence.tasks if page not in pages)
            strike = replace(signed(draft), tasks=new)
            size = len(encode(strike))
            if size <= room and len(whole.earlier) < MAX_EARLIER_STRIKES:
                whole, room = replace(whole, earlier=(strike, *whole.earlier)), room - size
                pages.update(new)
        return whole

    async def _hold_checkpoints(self, newest: str) -> None:
        """The store will have dropped a strike's policy by the time that the slash comes."""
        folder, ranked = self._strikes.folder, await asyncio.to_thread(self._strikes.ranked)
        manifests = dict.fromkeys(each.manifest for each in ranked)
        wanted = [
            m for m in manifests if not self._is_kept(m) and (m == newest or self._is_at_hand(m))
        ]
        del wanted[self._room_for_earlier() :]
        for manifest in _checkpoints_in(folder).difference(wanted):
            # Under another name first, so that half a checkpoint is never taken for a whole one.
            dropped = folder / ".dropped"
            await asyncio.to_thread(shutil.rmtree, dropped, True)
            await asyncio.to_thread(shutil.rmtree, (folder / manifest).rename(dropped))
        for manifest in wanted:
            await self._copy(manifest, folder)

    async def _copy(self, manifest: str, folder: Path) -> None:
        target, held = folder / manifest, self._strikes.folder / manifest
        if target.is_dir() or self._is_kept(manifest):
            return
        if held.is_dir():
            folder.mkdir(exist_ok=True)
            held.rename(target)
            return
        async with self._checkpoints.use(manifest) as source:
            await asyncio.to_thread(link_folder, source, target)

    def _room_for_earlier(self) -> int:
        if self._keep == 0:
            return 0
        return max(0, _EARLIER_CHECKPOINTS - len(_checkpoints_in(self._earlier)))

    def _is_kept(self, manifest: str) -> bool:
        return (self._folder / manifest).is_dir() or (self._earlier / manifest).is_dir()

    def _is_at_hand(self, manifest: str) -> bool:
        return (self._strikes.folder / manifest).is_dir() or manifest in self._checkpoints.whole()


def _checkpoints_in(folder: Path) -> set[str]:
    return {path.name for path in folder.glob(ANY_DIGEST)}


def replay_command(member: Member, folder: Path, code: Sequence[str]) -> str | None:
    """For its slash. It is empty if the checkpoint was not kept, and None with no evidence.

    `code` are the flags that the run's graders need.
    """
    path = folder.absolute() / f"{member.invite.key}.evidence"
    if not (member.slashed and member.evidence and path.exists()):
        return None
    policy, places = member.evidence_policy, (folder, folder / EARLIER_FOLDER)
    is_gone = policy is not None and not any((place / policy).is_dir() for place in places)
    return "" if is_gone else commands.verify(str(path), code)
