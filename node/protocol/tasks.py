"""Tasks as nodes get them, and which of them falls to whom."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import UNSET, Meta, UnsetType, field
from msgspec.structs import replace

from node.errors import Refused
from node.prefixes import shared_length
from node.protocol.episodes import MAX_ATTRIBUTES, Episode, EpisodeCase
from node.protocol.fields import Blob, Count, Digest, Fields, KiB, Name, Sentence, TokenId
from node.protocol.manifest import DownweightedTasks
from node.protocol.pool import Invite
from node.protocol.run import Recipe, Sampling, Source, Target

MAX_PROMPT_TOKENS = 1 << 17
# A TOPLOC proof of `PROOF_SIZE` bytes covers `CHUNK_TOKENS` tokens.
PROOF_SIZE = 258
CHUNK_TOKENS = 32
# In place of a down-weighted task another is drawn, up to this often.
_REDRAWS = 64


class Task(Fields, frozen=True):
    """A prompt, and the `answer` that its grader reads. The owner has run the chat template.

    A length target's sentence goes in after `splice` tokens. In an episode, the text of those
    tokens is its `first_turn`, to which the environment may add. Where the prompt begins the reply,
    the math and code graders read that `opening` before a completion.
    """

    prompt: Annotated[tuple[TokenId, ...], Meta(min_length=1, max_length=MAX_PROMPT_TOKENS)]
    answer: str
    splice: Count = 0
    opening: str | UnsetType = UNSET
    episode: Episode | UnsetType = UNSET

    def asking_for(self, target: Target | None) -> "Task":
        if target is None:
            return self
        before, after = self.prompt[: self.splice], self.prompt[self.splice :]
        splice = self.splice if self.episode else 0
        return replace(self, prompt=before + target.sentence + after, splice=splice)

    def may_become(self, prompt: tuple[int, ...], spell: Callable[[Sequence[int]], str]) -> bool:
        """Whether this is its prompt, but for a text that an environment may have added."""
        if not self.episode:
            return prompt == self.prompt
        own, other = spell(self.prompt), spell(prompt)
        kept = shared_length(own, other) + shared_length(own[::-1], other[::-1])
        return kept >= len(own)


class Page(Fields, frozen=True):
    """Some tasks. They travel in pages, so that a node holds only those it is working on."""

    tasks: tuple[Task, ...]
    version: Literal[1] = 1


class RewardCase(Fields, frozen=True):
    """A conformance case: what a reward function gave its owner for completions of one task."""

    answer: str
    texts: Annotated[tuple[str, ...], Meta(max_length=16)]
    rewards: Annotated[tuple[float, ...], Meta(max_length=16)]


class ConformanceSuite(Fields, frozen=True):
    """All that a plug-in runs beside its own file, and the cases that a node's copy must match.

    `modules` has a digest for each local module, and `packages` a version for each that they use.
    """

    modules: Annotated[dict[Sentence, Digest], Meta(max_length=1024)]
    packages: Annotated[dict[Name, Name], Meta(max_length=256)]
    cases: Annotated[tuple[RewardCase, ...], Meta(max_length=16)] = ()
    #: An environment's cases.
    episodes: Annotated[tuple[EpisodeCase, ...], Meta(max_length=16)] | UnsetType = field(
        default=UNSET, name="rehearsals"
    )


class Index(Fields, frozen=True):
    """The pages of a source, each after the number of its first task."""

    pages: Annotated[tuple[tuple[Count, Blob], ...], Meta(min_length=1)]
    version: Literal[1] = 1
    conformance: ConformanceSuite | UnsetType = field(default=UNSET, name="trial")


@dataclass(frozen=True)
class Assignment:
    """One group's work: a task, its grader's name, and a seed for each sample's noise.

    Nobody will check work that `is_trusted`, so it needs no proofs.
    """

    step: int
    slot: int
    task: Task
    grader: str
    seeds: tuple[int, ...]
    is_trusted: bool = False

    @property
    def environment_seed(self) -> int:
        """31 bits, which every generator of random numbers takes."""
        return self.seeds[0] >> 32


@dataclass(frozen=True)
class GroupFile:
    """A Parquet file that should hold the groups of exactly these assignments.

    The findings on it have witnesses if it has no proofs, or `wants_witnesses`.
    """

    assignments: list[Assignment]
    parquet: bytes
    has_proofs: bool = True
    wants_witnesses: bool = False


def largest_group(sampling: Sampling, prompt_tokens: int) -> int:
    """An upper bound on the bytes that one group adds to a submission."""
    proofs = -(-sampling.max_tokens // CHUNK_TOKENS) * PROOF_SIZE
    sample = 4 * (prompt_tokens + sampling.max_tokens) + proofs + 128
    if sampling.max_turns:
        sample += 8 * sampling.max_turns + MAX_ATTRIBUTES + 256
    return sampling.group_size * sample + 4 * KiB


class Draw:
    """Everything that is random about one slot. Neither worker nor validator has a say in it.

    Changing any derivation here makes honest rollouts of other versions look like fraud.
    """

    def __init__(self, run_id: str, invite: Invite, step: int, slot: int) -> None:
        self._rewards = invite.rewards
        self._step = step
        self._slot = slot
        member = bytes.fromhex(run_id + invite.key + invite.salt)
        self._of_step = b"intellect-node/assignment\0" + member + step.to_bytes(8)
        self._root = hashlib.sha256(self._of_step + slot.to_bytes(8)).digest()

    def task(
        self, recipe: Recipe, downweighted: DownweightedTasks | None = None
    ) -> tuple[Source, int]:
        source, number = self.place(recipe, downweighted)
        return recipe.sources[source], number

    def place(self, recipe: Recipe, downweighted: DownweightedTasks | None) -> tuple[int, int]:
        """A source's number, by weight among those that the invite allows, and a task's in it.

        `downweighted` is that of the policy's manifest, and has no bearing on the source.
        """
        if found := self._by_epochs(recipe):
            return found
        sources = recipe.sources
        allowed = {n: each for n, each in enumerate(sources) if each.reward in self._rewards}
        point = self._number("source") % max(1, sum(each.weight for each in allowed.values()))
        for number, source in allowed.items():
            if point < source.weight:
                return number, self._within(source.count, number, downweighted)
            point -= source.weight
        raise Refused("no-tasks", "the invite allows none of the run's reward functions")

    def _by_epochs(self, recipe: Recipe) -> tuple[int, int] | None:
        """A key goes once round its step's batch, from a start of its own. Then it draws."""
        epochs = recipe.epochs
        if not epochs or self._slot >= epochs.batch:
            return None
        start = int.from_bytes(hashlib.sha256(self._of_step).digest()[:8])
        tasks = sum(each.count for each in recipe.sources)
        number = epochs.task(tasks, self._step, (start + self._slot) % epochs.batch)
        for place, source in enumerate(recipe.sources):
            if number < source.count:
                return (place, number) if source.reward in self._rewards else None
            number -= source.count
        raise AssertionError("the task is in no source")

    def _within(self, count: int, source: int, downweighted: DownweightedTasks | None) -> int:
        number = self._number("task") % count
        for attempt in range(_REDRAWS):
            if not (downweighted and downweighted.has(source, number)):
                break
            if self._number(f"keep {attempt}") < downweighted.weight * (1 << 63):
                break
            number = self._number(f"task {attempt}") % count
        return number

    def target(self, targets: Sequence[Target]) -> Target | None:
        return targets[self._number("target") % len(targets)] if targets else None

    def seeds(self, group_size: int) -> tuple[int, ...]:
        return tuple(self._number(f"sample {index}") for index in range(group_size))

    def _number(self, label: str) -> int:
        """63 bits, which fit a signed 64-bit tensor."""
        return int.from_bytes(hashlib.sha256(self._root + label.encode()).digest()[:8]) >> 1
