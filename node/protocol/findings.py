"""What a validator finds in a group: a judgement, and the check that the group failed."""

from enum import Enum, StrEnum, auto
from typing import Annotated, Literal

from msgspec import Meta, field

from node.protocol.fields import Fields, Name, Sentence

MAX_WITNESSES = 16
#: The fewest marginal groups for which the owner's sequential test slashes a key.
FEWEST_MARGINAL = 5

Judgement = Literal["accepted", "inconclusive", "fraud"]


class Doubt(Enum):
    """What follows when a check is inconclusive."""

    #: It is rare for an honest key, though possible, and so counts against the key.
    MARGINAL = auto()
    #: Honest groups often do this. The group is dropped, and that is all.
    HARMLESS = auto()
    #: The cause may be users' code. The group is dropped, and the owner is told.
    USERS_CODE = auto()
    #: The cause may be that two devices round apart. Only the owner finds this.
    DEVICE = auto()
    #: It says nothing of the group, only of the validator. Another one should try.
    VALIDATOR = auto()


class Check(StrEnum):
    """One named test of a group. The names are on the wire, in stored verdicts and in messages."""

    doubt: Doubt

    def __new__(cls, name: str, doubt: Doubt = Doubt.VALIDATOR) -> "Check":
        check = str.__new__(cls, name)
        check._value_ = name
        check.doubt = doubt
        return check

    @classmethod
    def _missing_(cls, value: object) -> "Check":
        """A stored verdict may name the very rule that an unreadable file broke."""
        return cls.UNREADABLE

    #: Of an accepted group.
    NONE = "", Doubt.VALIDATOR

    # A validator runs these on a worker's group; see `node.proof.checks`.
    ASSIGNMENT = "assignment", Doubt.VALIDATOR
    TERMINATION = "termination", Doubt.HARMLESS
    TOPLOC = "toploc", Doubt.MARGINAL
    SAMPLING = "sampling", Doubt.MARGINAL
    REWARD = "reward", Doubt.HARMLESS
    #: Too high a reward, from a grader that two honest machines may differ on.
    REGRADING = "regrading", Doubt.MARGINAL
    #: A replay of the environment gives something else.
    ENVIRONMENT = "environment", Doubt.MARGINAL
    #: A mixture's statistics are out. Rounding can send a token to another expert, and no
    #: statistic bounds what follows from that.
    ROUTING = "routing", Doubt.HARMLESS

    #: A plug-in gave the worker and the validator different results.
    USERS_CODE = "users-code", Doubt.USERS_CODE
    ENVIRONMENT_FAILED = "environment-failed", Doubt.USERS_CODE
    #: An environment gave one validator two results.
    UNREPEATABLE = "unrepeatable", Doubt.USERS_CODE
    GRADING_FAILED = "grading-failed", Doubt.USERS_CODE

    #: The statistics are out, for a reason that may lie in two honest devices.
    ROUNDING = "rounding", Doubt.DEVICE
    #: The group rounds unlike the earlier groups of its device.
    HISTORY = "history", Doubt.DEVICE

    # An audit runs these on an uncertified validator's finding; see `node.proof.audit`.
    WITNESS = "witness", Doubt.VALIDATOR
    FALSE_APPROVAL = "false-approval", Doubt.VALIDATOR
    FALSE_ACCUSATION = "false-accusation", Doubt.VALIDATOR

    #: The validator's own compute process failed.
    ENGINE = "engine", Doubt.VALIDATOR
    #: It could not read the file of groups.
    UNREADABLE = "unreadable", Doubt.VALIDATOR
    #: The evidence is of a run whose graders or episodes this release no longer has.
    GRADER_VERSION = "grader-version", Doubt.VALIDATOR


class Finding(Fields, frozen=True):
    """The judgement of one group. `check` names the check that it failed.

    `witnesses` are the validator's own top values for the last chunk of each of the first samples.
    It gives them if it had no proofs, or if the job asks; see `node.proof.audit`. An accepted
    group's `logprobs` are sent if the job had proofs; see `node.proof.logprobs`.
    """

    judgement: Judgement
    check: Check = Check.NONE
    detail: Sentence = ""
    statistics: Annotated[dict[Name, float], Meta(max_length=16)] = field(
        default_factory=dict, name="figures"
    )
    witnesses: Annotated[tuple[bytes, ...], Meta(max_length=MAX_WITNESSES)] = ()
    logprobs: bytes = b""

    def __str__(self) -> str:
        return f"{self.check}: {self.detail}"[:300]

    @property
    def is_marginal(self) -> bool:
        """Whether it is rare for an honest key, though possible, and so counts against the key."""
        return self.judgement == "inconclusive" and self.check.doubt is Doubt.MARGINAL

    @property
    def is_validators_failure(self) -> bool:
        """Whether it says only that the validator could not check the group."""
        is_about_group = self.check.doubt not in (Doubt.VALIDATOR, Doubt.DEVICE)
        return self.judgement == "inconclusive" and not is_about_group
