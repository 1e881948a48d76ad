"""A run: what never changes (`Run`) and what does (`Head`)."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

from msgspec import UNSET, Meta, UnsetType, field
from msgspec.structs import force_setattr

from node.errors import Refused, UserError
from node.protocol.chat import THINK, Thinking
from node.protocol.envelope import NO_RUN, Record, Signed, verify
from node.protocol.episodes import EPISODE_VERSION, MAX_TURNS
from node.protocol.epochs import Epochs
from node.protocol.fields import (
    Blob,
    Count,
    Digest,
    Fields,
    KiB,
    Name,
    PublicKey,
    Sentence,
    TokenId,
    short,
)
from node.protocol.peer import MAX_OWN_RELAYS, Hardware, Roles
from node.protocol.thresholds import Thresholds

#: A head names only the keys that were banned last.
MAX_BANNED = 64
MAX_CALLED = 16
MAX_CUMULATIVE_DELTAS = 4

#: Of an adapter. The usual ones are from 1 to 256.
MAX_RANK = 1024
#: A plug-in's rewards lie within this of 0. The built-in ones are 0 or 1.
MAX_REWARD = 1e6
#: The newest version of the graders. It must rise whenever any of their results changes.
GRADER_VERSION = 2
#: The built-in graders whose rewards differ between versions.
VERSIONED_GRADERS = ("math", "code")
#: In place of a grader's name, where the run's owner grades. Nodes then report rewards of 0.
OWNER = "owner"

Precision = Literal["fp32", "bf16", "fp16"]
Quantization = Literal["int4"]


StopStringList = Annotated[
    tuple[Annotated[str, Meta(min_length=1, max_length=64)], ...], Meta(max_length=16)
]


class CandidateRule(Fields, frozen=True):
    """Which tokens may be drawn. Each default leaves its rule out. See `node.proof.candidates`."""

    top_k: Annotated[int, Meta(ge=0, le=1 << 24)] = 0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0


class Sampling(Fields, frozen=True):
    """How a group's completions are drawn, and where they end.

    A completion ends with a token in `stop`, or outside `stop_unless`, or with one that completes
    one of the `stop_strings`, or at `max_tokens`. In an episode such a token ends only a turn, and
    `max_tokens` counts the observations too.
    """

    group_size: Annotated[int, Meta(ge=1, le=256)]
    max_tokens: Annotated[int, Meta(ge=1, le=1 << 17)]
    temperature: Annotated[float, Meta(ge=0, le=100)]
    stop: Annotated[frozenset[TokenId], Meta(max_length=64)] = frozenset()
    stop_unless: Annotated[frozenset[TokenId], Meta(max_length=1024)] = frozenset()
    eos_floor: Annotated[float, Meta(ge=0, le=1)] = 0.0
    #: Special tokens that stay in the text that is graded, such as the end of a model's thinking.
    visible: Annotated[frozenset[TokenId], Meta(max_length=64)] | UnsetType = UNSET
    #: Only a run with episodes has these two.
    max_turns: Annotated[int, Meta(ge=1, le=MAX_TURNS)] | UnsetType = UNSET
    max_turn_tokens: Annotated[int, Meta(ge=1, le=1 << 17)] | UnsetType = UNSET
    #: Read `thinking_marks`.
    thinking: Thinking | UnsetType = UNSET
    #: Read `candidates`.
    candidate_rule: CandidateRule | UnsetType = UNSET
    stop_strings: StopStringList | UnsetType = UNSET

    @property
    def candidates(self) -> CandidateRule | None:
        """None if any token may be drawn."""
        return self.candidate_rule or None

    @property
    def thinking_marks(self) -> Thinking:
        return self.thinking or THINK

    @property
    def turns(self) -> int:
        return self.max_turns or 1

    @property
    def turn_tokens(self) -> int:
        return self.max_turn_tokens or self.max_tokens

    def cuts_off(self, tokens: Sequence[int]) -> bool:
        """Whether this whole completion ended only because it had reached the limit.

        There is no tokenizer here, so a stop string in the very last token goes unseen.
        """
        if self.stop_strings and len(tokens) < self.max_tokens:
            return False
        return not self.stops_at(tokens[-1])

    def stops_at(self, token: int) -> bool:
        return token in self.stop or (bool(self.stop_unless) and token not in self.stop_unless)


class Source(Fields, frozen=True):
    """Tasks that share a grader, which `reward` names. `index` lists the pages that hold them."""

    reward: Name
    weight: Annotated[int, Meta(ge=1, le=1 << 32)]
    count: Annotated[int, Meta(ge=1, le=1 << 32)]
    index: Blob
    #: The package that has the grader, if it is a plug-in from one.
    package: Name = ""
    #: Whether `reward` names an environment.
    has_environment: bool | UnsetType = field(default=UNSET, name="plays")


def rewards_agree(one: float, other: float) -> bool:
    """Two machines may round a plug-in's arithmetic apart."""
    return math.isclose(one, other, rel_tol=1e-6, abs_tol=1e-9)


def is_plugin(reward: str) -> bool:
    """A plug-in goes by `name@version`, and a built-in reward by its name alone."""
    return "@" in reward


def has_versions(reward: str) -> bool:
    """Whether this grader's rewards may differ between versions of the graders."""
    return reward in VERSIONED_GRADERS or is_plugin(reward)


class Target(Fields, frozen=True):
    """A length to aim for, and the sentence that asks for it."""

    tokens: Annotated[int, Meta(ge=1, le=1 << 17)]
    sentence: Annotated[tuple[TokenId, ...], Meta(max_length=64)]


class Model(Fields, frozen=True):
    """A run's model, with the digests of the files that say how its weights are to be run."""

    name: Sentence
    config: Digest
    tokenizer: Digest
    parameters: Count
    vocabulary: Annotated[int, Meta(ge=1, le=1 << 24)]
    width: Annotated[int, Meta(ge=1, le=1 << 24)]
    #: How the weights of its layers are published, if not in bf16.
    quantization: Quantization | UnsetType = UNSET


class Lora(Fields, frozen=True):
    """The adapter that a run trains. `base` is the base's NAME@REVISION on the hub, if any."""

    rank: Annotated[int, Meta(ge=1, le=MAX_RANK)]
    alpha: float
    targets: Annotated[tuple[Name, ...], Meta(max_length=64)]
    parameters: Count
    base: Sentence = ""


class Recipe(Fields, frozen=True):
    """All that a worker and a validator must agree on to get the same rollouts."""

    model: Model
    precision: Precision
    sampling: Sampling
    sources: Annotated[tuple[Source, ...], Meta(min_length=1, max_length=32)]
    longest_prompt: Annotated[int, Meta(ge=1, le=1 << 17)]
    targets: Annotated[tuple[Target, ...], Meta(max_length=16)] = ()
    #: Where a stored run names fp16. It is moved to `precision` on decoding.
    dtype: Name | UnsetType = UNSET
    #: Read `grades_by`.
    grader_version: Count | UnsetType = UNSET
    #: Whether manifests say which tasks are drawn less often.
    downweights_tasks: bool | UnsetType = field(default=UNSET, name="rests_tasks")
    lora: Lora | UnsetType = UNSET
    #: Whether the owner grades episodes, whose sources name their environments in its place.
    owner_grades: bool | UnsetType = UNSET
    #: Only a run with episodes has one.
    episode_version: Count | UnsetType = UNSET
    #: Without these, each group's task is drawn by itself.
    epochs: Epochs | UnsetType = UNSET

    def __post_init__(self) -> None:
        if self.dtype == "fp16":
            force_setattr(self, "precision", self.dtype)
            force_setattr(self, "dtype", UNSET)

    @property
    def has_outdated_graders(self) -> bool:
        """Whether its nodes would have to grade as an earlier release did."""
        is_versioned = any(has_versions(source.reward) for source in self.sources)
        return is_versioned and self.grader_version != GRADER_VERSION

    @property
    def has_outdated_episodes(self) -> bool:
        """Whether its nodes would have to frame turns and read calls as an earlier release did."""
        return (
            any(each.has_environment for each in self.sources)
            and self.episode_version != EPISODE_VERSION
        )

    @property
    def grades_by(self) -> int:
        return self.grader_version or 1

    @property
    def trained_parameters(self) -> int:
        return self.lora.parameters if self.lora else self.model.parameters

    @property
    def is_graded_by_owner(self) -> bool:
        return bool(self.owner_grades) or any(source.reward == OWNER for source in self.sources)


class Run(Record, frozen=True):
    """What never changes in a run. Its digest is the run id, so the id pins the owner's key.

    A run with no recipe only publishes checkpoints. With `members_only`, peers serve checkpoints
    and tasks only to those who show an invite, even while the run is public.
    """

    KIND = "run"
    LIMIT = 16 * KiB

    name: Name
    nonce: Digest
    recipe: Recipe | None
    members_only: bool = False
    #: The least that a node must have in order to generate or validate.
    needs: Hardware | None = None

    @property
    def sources(self) -> tuple[Source, ...]:
        return self.recipe.sources if self.recipe else ()

    @property
    def graders(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(source.reward for source in self.sources))


class RunId(NamedTuple):
    """All that a node knows of a private run until it is admitted, named as in `Signed`."""

    digest: str
    signer: str


def verify_run(raw: bytes, run_id: str) -> Signed[Run]:
    run = verify(raw, Run)
    if run.digest != run_id:
        raise Refused("wrong-run", f"asked for run {short(run_id)}, got {short(run.digest)}")
    return run


def recipe_of(run: Signed[Run]) -> Recipe:
    if run.body.recipe is None:
        raise UserError(f"run {short(run.digest)} only publishes checkpoints; relay or fetch it")
    return run.body.recipe


class Policy(Fields, frozen=True):
    """The weights after `step` training steps."""

    step: Count
    manifest: Digest


class OpenStep(Fields, frozen=True):
    """A step that is short of groups, and the policy that they are to be of."""

    step: Count
    policy: Policy


class CumulativeDeltaRef(Fields, frozen=True):
    """A `CumulativeDelta` to this policy, by its digest, and the size of its delta."""

    to: Policy
    cumulative_delta: Digest
    size: Count


class BaseModelInfo(Fields, frozen=True):
    """What a node that has the base model needs in order to begin from it.

    `revision` is its commit on Hugging Face, if it is there. `manifest` is policy 0's, if the owner
    keeps that. No node needs a version before `anchor`.
    """

    revision: Annotated[str, Meta(pattern=r"\A([0-9a-f]{40})?\Z")] = ""
    manifest: Digest | None = None
    cumulative_deltas: Annotated[
        tuple[CumulativeDeltaRef, ...], Meta(max_length=MAX_CUMULATIVE_DELTAS)
    ] = ()
    anchor: Policy | None = None


class RoleMemory(Fields, frozen=True):
    """The least bytes in which a node can do each kind of work on the longest sample."""

    generating: Count
    validating: Count


class RunMemory(Fields, frozen=True):
    """The owner's estimate, from the model's shapes, for each kind of device."""

    cpu: RoleMemory
    gpu: RoleMemory

    def on(self, is_gpu: bool) -> RoleMemory:
        return self.gpu if is_gpu else self.cpu


class Head(Record, frozen=True):
    """The run as it stands. `snapshot` is the policy that peers keep whole for newcomers.

    `wanted` are the roles that it is short of, and `ledger` the newest entry. A node whose key
    opens with one of `called` has a command waiting.
    """

    KIND = "head"
    LIMIT = 16 * KiB

    sequence: Count
    state: Literal["running", "paused", "finished"]
    newest: Policy
    snapshot: Policy = field(name="base")
    open_steps: Annotated[tuple[OpenStep, ...], Meta(max_length=16)] = ()
    thresholds: Thresholds | None = None
    banned: Annotated[tuple[PublicKey, ...], Meta(max_length=MAX_BANNED)] = ()
    note: Sentence = ""
    wanted: Roles = ()
    ledger: Digest | None = None
    called: Annotated[tuple[Name, ...], Meta(max_length=MAX_CALLED)] = ()
    #: The relays that the owner uses, if it names any.
    relays: Annotated[tuple[PublicKey, ...], Meta(max_length=MAX_OWN_RELAYS)] = ()
    #: An invite whose `bans` is below this has expired: its key may be banned and no longer listed.
    invites_from: Count = 0
    #: Of a finished run, the one that its owner has gone on to.
    successor: Digest | UnsetType = UNSET
    base_model: BaseModelInfo | UnsetType = UNSET
    #: Whether the run is listed in the DHT. Nothing of any other run is served to a stranger.
    public: bool = False
    #: So that a node can choose its role before it has downloaded anything.
    memory: RunMemory | None = None

    @property
    def is_blank(self) -> bool:
        return self.newest.manifest == NO_RUN

    def for_anyone(self) -> "Head":
        """What may stand in the DHT. Of a private run, that is only whether it has ended."""
        if self.public:
            return self
        nothing = Policy(0, NO_RUN)
        note = "its owner has ended it" if self.state == "finished" else ""
        if self.successor:
            note = f"its owner has gone on to run {self.successor}"
        return Head(
            self.sequence, self.state, nothing, nothing, note=note, successor=self.successor
        )
