"""The file that a slash leaves behind, and its replay. Only signed records in it are believed."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from node.errors import Refused, UserError
from node.proof.audit import audit
from node.proof.rollouts import read_groups
from node.protocol.assignments import Assignments
from node.protocol.envelope import Record, Signed, verify
from node.protocol.fields import Digest, Fields, KiB, MiB, PublicKey, Sentence, decode, digest_of
from node.protocol.manifest import Manifest
from node.protocol.pool import Finding, Invite, Job, Submission, Verdict
from node.protocol.run import Recipe, Run, Thresholds
from node.protocol.tasks import GroupFile
from node.runtime.files import hash_file

MAX_EVIDENCE_SIZE = 256 * MiB


class Charge(Record, frozen=True):
    """The owner's word on whom it slashed, and by which rules. `invite` is the author's."""

    KIND = "charge"
    LIMIT = 16 * KiB

    accused: PublicKey
    reason: Sentence
    submission: Digest
    invite: Invite
    thresholds: Thresholds


class Evidence(Fields, frozen=True):
    """`tasks` has the pages that the slots draw on. A validator's has `job` and `verdict`."""

    run: bytes
    charge: bytes
    manifest: bytes
    submission: bytes
    parquet: bytes
    tasks: tuple[bytes, ...]
    job: bytes | None = None
    verdict: bytes | None = None
    version: Literal[1] = 1


@dataclass(frozen=True)
class Exhibit:
    """Evidence whose signatures hold. `claimed` has an accused validator's findings, by slot."""

    run: Signed[Run]
    recipe: Recipe
    charge: Charge
    manifest: Signed[Manifest]
    file: GroupFile
    claimed: dict[int, Finding] | None

    def check_model(self, folder: Path) -> None:
        files = {file.name: file.sha256 for file in self.manifest.body.files}
        fetch = f"intellect-node fetch {self.run.digest} --step {self.manifest.body.step} --out DIR"
        for name in sorted({*files, *(path.name for path in folder.glob("*.safetensors"))}):
            if not (folder / name).is_file() or hash_file(folder / name) != files.get(name):
                raise UserError(
                    f"{folder} is not the checkpoint of this evidence ({name} is missing or "
                    f"differs); pass --model DIR, after '{fetch}' if you lack it"
                )

    def of_the_accused(self, replayed: list[Finding]) -> dict[int, Finding]:
        """By slot, from the findings of a replay of the submission."""
        slots = [assignment.slot for assignment in self.file.assignments]
        found = dict(zip(slots, replayed, strict=True))
        if self.claimed is None:
            return found
        rules = (self.recipe.model.width, self.charge.thresholds)
        return {
            group.slot: audit(group, self.claimed[group.slot], found[group.slot], *rules)
            for group in read_groups(self.file.parquet, slots, self.recipe)
            if group.slot in self.claimed
        }


async def open_evidence(path: Path) -> Exhibit:
    try:
        with path.open("rb") as file:
            if len(data := file.read(MAX_EVIDENCE_SIZE + 1)) > MAX_EVIDENCE_SIZE:
                raise Refused("oversized", f"the limit is {MAX_EVIDENCE_SIZE} bytes")
        return await _verify(decode(data, Evidence))
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except Refused as refusal:
        raise UserError(f"{path} is not valid evidence: {refusal}") from refusal


async def _verify(evidence: Evidence) -> Exhibit:
    run = verify(evidence.run, Run)
    charge = verify(evidence.charge, Charge, run.digest, run.signer).body
    manifest = verify(evidence.manifest, Manifest, run.digest, run.signer)
    submission = verify(evidence.submission, Submission, run.digest, charge.invite.key)
    body, recipe = submission.body, run.body.recipe
    named = (charge.submission, body.manifest, body.parquet)
    if recipe is None or named != (submission.digest, manifest.digest, digest_of(evidence.parquet)):
        raise Refused("damaged", "its parts do not belong together")
    if body.rewards != charge.invite.rewards:
        raise Refused("damaged", "the submission was drawn with another invite")
    pages = {digest_of(blob): blob for blob in evidence.tasks}

    async def fetch(digest: str, _: int) -> bytes:
        if digest not in pages:
            raise Refused("damaged", "a page of tasks is missing")
        return pages[digest]

    work = await Assignments(run.digest, recipe, fetch).of(charge.invite, body.step, body.slots)
    claimed = None
    if charge.accused != submission.signer:
        job = verify(evidence.job or b"", Job, run.digest, run.signer)
        verdict = verify(evidence.verdict or b"", Verdict, run.digest, charge.accused).body
        if verdict.job != job.digest:
            raise Refused("damaged", "the verdict is on another job")
        claimed = {
            slot: finding
            for entry, findings in zip(job.body.entries, verdict.findings, strict=False)
            if (entry.invite, entry.step) == (charge.invite, body.step)
            for slot, finding in zip(entry.slots, findings, strict=False)
        }
    return Exhibit(run, recipe, charge, manifest, GroupFile(work, evidence.parquet), claimed)
