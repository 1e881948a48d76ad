"""The file that a slash leaves behind, and its replay. Only signed records in it are believed."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, field

from node.errors import Refused, UserError
from node.proof.audit import audit, counts_against_validator
from node.proof.no_fault import downgrade_reward, downgraded
from node.proof.rollouts import read_groups
from node.protocol.assignments import Assignments
from node.protocol.envelope import Record, Signed, verify
from node.protocol.fields import Digest, Fields, KiB, MiB, PublicKey, Sentence, decode, digest_of
from node.protocol.findings import FEWEST_MARGINAL, Check, Finding, Judgement
from node.protocol.manifest import Manifest
from node.protocol.pool import Invite, Job, Submission, Verdict
from node.protocol.run import GRADER_VERSION, VERSIONED_GRADERS, Recipe, Run
from node.protocol.tasks import GroupFile
from node.protocol.thresholds import Thresholds
from node.runtime.portable import signed_hash

MAX_EVIDENCE_SIZE = 256 * MiB
MAX_EARLIER_STRIKES = 16
#: Beside the evidence, the folder of the checkpoints that only earlier strikes need.
EARLIER_FOLDER = "earlier"


class Accusation(Record, frozen=True):
    """The owner's word on whom it slashed, and by which rules. `invite` is the author's."""

    KIND = "charge"
    LIMIT = 16 * KiB

    accused: PublicKey
    reason: Sentence
    submission: Digest
    invite: Invite
    thresholds: Thresholds


class Evidence(Fields, frozen=True):
    """The file that a slash leaves: signed records, and what a replay needs beside them.

    `tasks` has the pages that the slots draw on. A validator's has `job` and `verdict`.

    `earlier` has the strikes that added up to the slash, oldest first. Each has an accusation of
    its own, but its `run` is empty, and its `tasks` lack the pages that the file has elsewhere.
    """

    run: bytes
    accusation: bytes = field(name="charge")
    manifest: bytes
    submission: bytes
    parquet: bytes
    tasks: tuple[bytes, ...]
    job: bytes | None = None
    verdict: bytes | None = None
    version: Literal[1] = 1
    earlier: Annotated[tuple["Evidence", ...], Meta(max_length=MAX_EARLIER_STRIKES)] = ()


@dataclass(frozen=True)
class EvidenceItem:
    """One strike, whose signatures hold. `claimed` has an accused validator's findings, by slot."""

    run: Signed[Run]
    recipe: Recipe
    accusation: Accusation
    manifest: Signed[Manifest]
    step: int
    file: GroupFile
    claimed: dict[int, Finding] | None

    def find_checkpoint(self, evidence: Path, given: Sequence[Path]) -> Path:
        """The first folder that has it: of those given, or else of those kept beside the file."""
        places = (evidence.parent, evidence.parent / EARLIER_FOLDER)
        folders = [*given, *(place / self.manifest.digest for place in places)]
        differences = []
        for folder in folders:
            name = self._first_difference(folder)
            if name is None:
                return folder
            differences.append(f"in {folder}, {name} is missing or differs")
        step = self.manifest.body.step
        raise UserError(
            f"the checkpoint of step {step} was not found "
            f"({'; '.join(differences[: len(given) or 1])}). The trainer keeps it beside the "
            "evidence as far as verification.keep_checkpoints allows, and peers drop old steps; "
            "pass --model with a copy of it"
        )

    def _first_difference(self, folder: Path) -> str | None:
        files = {file.name: file.sha256 for file in self.manifest.body.files}
        for name in sorted({*files, *(path.name for path in folder.glob("*.safetensors"))}):
            if not (folder / name).is_file() or signed_hash(folder / name) != files.get(name):
                return name
        return None

    def of_the_accused(self, replayed: list[Finding]) -> dict[int, Finding]:
        """The findings against the accused, by slot, from those of a replay of the submission."""
        slots = [assignment.slot for assignment in self.file.assignments]
        graders = {each.slot: each.grader for each in self.file.assignments}

        def fair(slot: int, finding: Finding) -> Finding:
            if graders[slot] in VERSIONED_GRADERS and self.recipe.grades_by != GRADER_VERSION:
                why = f"the run had version {self.recipe.grades_by} of this grader, which is gone"
                return downgrade_reward(finding, Check.GRADER_VERSION, why)
            if finding.check == Check.ENVIRONMENT and self.recipe.has_outdated_episodes:
                why = "the run framed its turns by an earlier release's rules, which are gone"
                return Finding("inconclusive", Check.GRADER_VERSION, why)
            return downgraded(finding, graders[slot])

        found = dict(zip(slots, map(fair, slots, replayed), strict=True))
        if self.claimed is None:
            return found
        audited = {}
        for group in read_groups(self.file.parquet, slots, self.recipe):
            if group.slot in self.claimed and not group.failure:
                audited[group.slot] = audit(
                    group,
                    fair(group.slot, self.claimed[group.slot]),
                    found[group.slot],
                    self.recipe.model.width,
                    self.accusation.thresholds,
                )
        return audited


class ReplayResult:
    """What the replays of a file's strikes add up to. No group counts twice."""

    def __init__(self) -> None:
        self._judgements: set[Judgement] = set()
        self._marginal: set[tuple[str, str, int, int]] = set()

    def add(self, item: EvidenceItem, findings: dict[int, Finding]) -> None:
        """Counts a strike, by the findings that `EvidenceItem.of_the_accused` gives."""
        is_validator = item.claimed is not None
        for slot, finding in findings.items():
            self._judgements.add(finding.judgement)
            is_open = finding.judgement == "inconclusive"
            if finding.is_marginal or (
                is_validator and is_open and counts_against_validator(finding)
            ):
                author = item.accusation.invite.key
                policy = item.manifest.digest
                self._marginal.add((author, policy, item.step, slot))

    def skip(self) -> None:
        """A strike could not be replayed, so the rest cannot clear the accused."""
        self._judgements.add("inconclusive")

    @property
    def marginal(self) -> int:
        return len(self._marginal)

    @property
    def outcome(self) -> Judgement:
        if "fraud" in self._judgements or self.marginal >= FEWEST_MARGINAL:
            return "fraud"
        return "inconclusive" if "inconclusive" in self._judgements else "accepted"


async def open_evidence(path: Path) -> list[EvidenceItem]:
    """The earlier strikes, oldest first, and then the one for which the key was slashed."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_EVIDENCE_SIZE + 1)
            if len(data) > MAX_EVIDENCE_SIZE:
                raise Refused("oversized", f"the limit is {MAX_EVIDENCE_SIZE} bytes")
        return await _verify_all(decode(data, Evidence))
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except Refused as refusal:
        raise UserError(f"{path} is not valid evidence: {refusal}") from refusal


async def _verify_all(evidence: Evidence) -> list[EvidenceItem]:
    run = verify(evidence.run, Run)
    strikes = (*evidence.earlier, evidence)
    pages = {digest_of(blob): blob for strike in strikes for blob in strike.tasks}
    items = [await _verify(strike, run, pages) for strike in strikes]
    if len({item.accusation.accused for item in items}) > 1:
        raise Refused("damaged", "an earlier strike is against another key")
    return items


async def _verify(evidence: Evidence, run: Signed[Run], pages: dict[str, bytes]) -> EvidenceItem:
    accusation = verify(evidence.accusation, Accusation, run.digest, run.signer).body
    manifest = verify(evidence.manifest, Manifest, run.digest, run.signer)
    submission = verify(evidence.submission, Submission, run.digest, accusation.invite.key)
    body = submission.body
    recipe = run.body.recipe
    named = (accusation.submission, body.manifest, body.parquet)
    if recipe is None or named != (submission.digest, manifest.digest, digest_of(evidence.parquet)):
        raise Refused("damaged", "its parts do not belong together")
    if body.rewards != accusation.invite.rewards:
        raise Refused("damaged", "the submission was drawn with another invite")

    async def fetch(digest: str, _: int) -> bytes:
        if digest not in pages:
            raise Refused("damaged", "a page of tasks is missing")
        return pages[digest]

    async def own_manifest(_: str) -> Signed[Manifest]:
        return manifest

    assignments = Assignments(run.digest, recipe, fetch, own_manifest)
    work = await assignments.of(accusation.invite, body.step, body.slots, manifest.digest)
    claimed = None
    if accusation.accused != submission.signer:
        job = verify(evidence.job or b"", Job, run.digest, run.signer)
        verdict = verify(evidence.verdict or b"", Verdict, run.digest, accusation.accused).body
        if verdict.job != job.digest:
            raise Refused("damaged", "the verdict is on another job")
        if job.body.manifest != manifest.digest:
            raise Refused("damaged", "the job is for another policy")
        claimed = {
            slot: finding
            for entry, findings in zip(job.body.entries, verdict.findings, strict=False)
            if (entry.invite, entry.step) == (accusation.invite, body.step)
            for slot, finding in zip(entry.slots, findings, strict=False)
        }
    file = GroupFile(work, evidence.parquet, wants_witnesses=claimed is not None)
    return EvidenceItem(run, recipe, accusation, manifest, body.step, file, claimed)
