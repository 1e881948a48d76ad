"""What members and the owner say to each other. Every exchange starts at the member.

    Join                  -> Acknowledgement, Invite, Head + the run's record
    Heartbeat             -> Invite, Standing, Head
    SlotRequest           -> Lease
    Submission + Parquet  -> Receipt
    JobRequest            -> Job + Parquet files, or Acknowledgement
    Verdict, Log          -> Acknowledgement

Any of them may get a `Refusal` instead. All are safe to repeat.
"""

from typing import Annotated, Literal

from msgspec import Meta

from node.errors import Refused
from node.protocol.diagnosis import Diagnosis, Progress
from node.protocol.envelope import Record
from node.protocol.fields import Count, Digest, Fields, KiB, MiB, Name, PublicKey, Sentence, decode
from node.protocol.findings import Check, Finding
from node.protocol.peer import Hardware, Roles
from node.protocol.run import OpenStep
from node.protocol.thresholds import Thresholds
from node.protocol.version import UNNUMBERED

HEARTBEAT_SECONDS = 15.0
MAX_SUBMISSION_GROUPS = 256
MAX_JOB_SUBMISSIONS = 16
MAX_JOB_GROUPS = 256
MAX_LOG_LINES = 200
MAX_SETUP = 160
# The Parquet files of one submission, or of one job together.
MAX_FILES_SIZE = 32 * MiB
MAX_MESSAGE_SIZE = MAX_FILES_SIZE + 4 * MiB

ReceiptOutcome = Literal[
    "pending", "accepted", "stale", "duplicate", "inconclusive", "fraud", "practice"
]
#: In the first phases a node takes no work, and nothing is expected of it.
Phase = Literal["starting", "paused", "declined", "ready"]
#: What a ready node's work waits for: its first policy, its engine, a later policy, or its line.
Wait = Literal["downloading", "loading", "updating", "uploading"]
#: What keeps a ready node from its work: a `Wait`, or a failure.
Hindrance = Literal["", Wait, "stuck", "crashed"]
#: The reason of the refusal that a node gets once it has failed its practice.
PRACTICE = "practice"
_Rewards = Annotated[tuple[Name, ...], Meta(max_length=64)]


class Message(Fields, frozen=True):
    """A call to the owner, or its reply: signed records, and the files that they name by digest."""

    records: Annotated[tuple[bytes, ...], Meta(max_length=64)] = ()
    files: Annotated[tuple[bytes, ...], Meta(max_length=MAX_JOB_SUBMISSIONS)] = ()
    version: Literal[1] = 1


def open_message(data: bytes) -> Message:
    if len(data) > MAX_MESSAGE_SIZE:
        raise Refused("oversized", f"a message of {len(data)} bytes; limit {MAX_MESSAGE_SIZE}")
    return decode(data, Message)


class Heartbeat(Record, frozen=True):
    """A member's word that it is there. The first one asks for an invite.

    `rewards` are the graders that the node has.
    `setup` names its engine, device and dtype. A key practises once with each.
    `declines` says why it cannot generate for this run, if it cannot.
    """

    KIND = "heartbeat"
    LIMIT = 32 * KiB

    sequence: Count
    name: Name
    roles: Roles
    rewards: _Rewards
    hardware: Hardware
    activity: Sentence
    metrics: Annotated[dict[Name, Count], Meta(max_length=16)] = {}  # noqa: RUF012 (msgspec copies)
    protocol: Count = UNNUMBERED
    setup: Annotated[str, Meta(max_length=MAX_SETUP)] = ""
    phase: Phase = "ready"
    hindrance: Hindrance = ""
    declines: Sentence = ""
    progress: Progress | None = None


class Invite(Record, frozen=True):
    """The owner's admission of a key.

    The salt is drawn after the key is seen, so nobody can make keys until the prompts suit.
    `bans` is how many bans there had been when it was issued; see `Head.invites_from`.
    """

    KIND = "invite"
    LIMIT = 24 * KiB

    key: PublicKey
    salt: Digest
    rewards: _Rewards
    certified: bool
    bans: Count = 0


class LeaseRequest(Record, frozen=True):
    """A worker's request for more slots.

    `made` gives, for each step, the slots that the worker has generated, sent or not.
    `at_once` is how many groups it would like to generate together.
    """

    KIND = "lease-request"
    LIMIT = 2 * KiB

    sequence: Count
    made: Annotated[dict[Count, Count], Meta(max_length=64)]
    at_once: Annotated[int, Meta(ge=1, le=MAX_SUBMISSION_GROUPS)]


class Lease(Record, frozen=True):
    """The key may fill these slots of `open_step`. If there is none, `why` says why.

    If it `is_trusted`, nobody will check the groups, so they need no proofs.
    """

    KIND = "lease"
    LIMIT = 2 * KiB

    request: Digest
    open_step: OpenStep | None
    first_slot: Count = 0
    groups: Annotated[int, Meta(ge=0, le=MAX_SUBMISSION_GROUPS)] = 0
    why: Sentence = ""
    is_practice: bool = False
    is_trusted: bool = False

    @property
    def slots(self) -> range:
        return range(self.first_slot, self.first_slot + self.groups)


class Submission(Record, frozen=True):
    """Commits to a Parquet file of whole groups, for the slots from `first_slot` on.

    `rewards` are those of the invite that the slots were drawn with.
    """

    KIND = "submission"
    LIMIT = 24 * KiB

    step: Count
    manifest: Digest
    first_slot: Count
    groups: Annotated[int, Meta(ge=1, le=MAX_SUBMISSION_GROUPS)]
    parquet: Digest
    rewards: _Rewards

    @property
    def slots(self) -> range:
        return range(self.first_slot, self.first_slot + self.groups)


class Receipt(Record, frozen=True):
    """The owner's word on a submission. `check` is the one for which a group of it was dropped."""

    KIND = "receipt"
    LIMIT = 2 * KiB

    submission: Digest
    step: Count
    outcome: ReceiptOutcome
    reason: Sentence = ""
    check: Check = Check.NONE


class Totals(Fields, frozen=True):
    """Counts of groups, and credit, which is the tokens that were generated, checked or trained."""

    accepted: Count = 0
    rejected: Count = 0
    trained_on: Count = 0
    credit: Count = 0
    #: Those of the credit whose gradient it has computed.
    gradient_tokens: Count = 0


class MemberStatus(Record, frozen=True):
    """A member as the owner sees it.

    A command is a name: `restart` or `send-log`. It answers one heartbeat, so cannot be replayed.
    """

    # An owner of any protocol answers a heartbeat under this name, which is how a node learns
    # who should upgrade.
    KIND = "standing"
    LIMIT = 40 * KiB

    heartbeat: Digest
    totals: Totals
    receipts: tuple[Receipt, ...]
    slashed: Sentence | None
    commands: Annotated[tuple[Name, ...], Meta(max_length=4)] = ()
    #: What the run as a whole is doing, or waiting for.
    activity: Sentence = ""
    protocol: Count = UNNUMBERED
    diagnosis: Diagnosis | None = None


class Log(Record, frozen=True):
    """A node's recent log, which the owner asked for. `lines` is None if it may not be shared."""

    KIND = "log"
    LIMIT = 512 * KiB

    heartbeat: Count
    lines: Annotated[tuple[Sentence, ...], Meta(max_length=MAX_LOG_LINES)] | None


class Refusal(Record, frozen=True):
    KIND = "refusal"
    LIMIT = 4 * KiB

    call: Digest
    reason: Name
    detail: Sentence


class Acknowledgement(Record, frozen=True):
    """The owner has had this call, and has nothing else to say to it."""

    KIND = "acknowledgement"
    LIMIT = 1 * KiB

    call: Digest


class JobRequest(Record, frozen=True):
    KIND = "job-request"
    LIMIT = 1 * KiB

    sequence: Count


class JobEntry(Fields, frozen=True):
    """Some groups of a worker's submission, with the invite that fixes their assignments.

    `parquet` is the digest of a file that the owner made of just these groups.
    """

    invite: Invite
    step: Count
    slots: Annotated[tuple[Count, ...], Meta(min_length=1, max_length=MAX_SUBMISSION_GROUPS)]
    parquet: Digest
    #: Asks for witnesses although the file has proofs, in order to audit another validator.
    wants_witnesses: bool = False


class Job(Record, frozen=True):
    """Submissions of one policy. The message's files are theirs, in the same order.

    Only a certified validator's files have the workers' proofs.
    """

    KIND = "job"
    LIMIT = 256 * KiB

    request: Digest
    manifest: Digest
    thresholds: Thresholds
    has_proofs: bool
    entries: Annotated[tuple[JobEntry, ...], Meta(min_length=1, max_length=MAX_JOB_SUBMISSIONS)]
    is_practice: bool = False


class Verdict(Record, frozen=True):
    """A validator's answer to a job: for each entry, a finding for each of its groups."""

    KIND = "verdict"
    # A job's log-probabilities have under 6 MiB.
    LIMIT = 10 * MiB

    job: Digest
    findings: Annotated[tuple[tuple[Finding, ...], ...], Meta(max_length=MAX_JOB_SUBMISSIONS)]
