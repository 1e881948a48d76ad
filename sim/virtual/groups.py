"""Stand-ins for groups and their files, with the sizes and the worth of real ones but no text."""

import random
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import numpy as np

from node.proof.group_files import GroupFiles
from node.proof.polynomial import TOP, encode, pack_witness
from node.proof.rollouts import Completion, Group
from node.protocol.findings import MAX_WITNESSES, Check, Finding
from node.protocol.run import Recipe
from node.protocol.tasks import CHUNK_TOKENS, PROOF_SIZE, Assignment
from sim.virtual.spec import PoolPlan

# One chunk's top values, with their proof. Every honest sample and witness is made of them.
_INDICES = np.arange(TOP)
_BITS = np.full(TOP, 0x3F80)
_PROOFS = tuple(encode(_INDICES[None], _BITS[None]))
_WITNESS = pack_witness(_INDICES, _BITS)
# A simulated file holds only its number, and the size that the real one would have.
_FILE = struct.Struct("QQ")


@dataclass(frozen=True)
class PlannedGroup(Group):
    """A group that says what it was made from, in the place of tokens that would show it."""

    assignment: Assignment
    manifest: str
    #: What a validator will find, if its worker has cheated.
    flaw: Finding | None

    @cached_property
    def token_count(self) -> int:
        return len(self.completions) * len(self.completions[0].tokens)

    @property
    def observed_count(self) -> int:
        return 0

    @property
    def is_trusted(self) -> bool:
        return self.assignment.is_trusted

    def without_proofs(self) -> "PlannedGroup":
        return self


def draw_group(
    plan: PoolPlan, rng: random.Random, assignment: Assignment, manifest: str, flaw: Finding | None
) -> PlannedGroup:
    """A group of random length and worth. Its samples have one length, as real ones tend to."""
    work, sampling = plan.work, plan.sampling
    length = work.mean_tokens * rng.lognormvariate(-(work.spread**2) / 2, work.spread)
    tokens = cast(tuple[int, ...], range(min(sampling.max_tokens, max(1, round(length)))))
    has_signal = rng.random() < work.signal and not (flaw and flaw.check == Check.REWARD)
    prompt = range(assignment.seeds[0], assignment.seeds[0] + work.prompt_tokens)
    return PlannedGroup(
        slot=assignment.slot,
        prompt=cast(tuple[int, ...], prompt),
        completions=(Completion(tokens, _PROOFS),) * sampling.group_size,
        rewards=(float(has_signal), *[0.0] * (sampling.group_size - 1)),
        assignment=assignment,
        manifest=manifest,
        flaw=flaw,
    )


def honest_finding(group: PlannedGroup, assignment: Assignment, manifest: str) -> Finding:
    """What a prefill would show of a group that should be of this assignment and policy."""
    if group.assignment != assignment:
        return Finding("fraud", Check.ASSIGNMENT)
    if group.manifest != manifest:
        return Finding("fraud", Check.TOPLOC)
    witnesses = (_WITNESS,) * min(MAX_WITNESSES, len(group.completions))
    return group.flaw or Finding("accepted", witnesses=witnesses)


class PlannedFiles(GroupFiles):
    """Keeps the groups of every file, so that a file need only say which they are."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self._contents: list[Sequence[Group]] = []

    def write(self, groups: Sequence[Group]) -> bytes:
        self._contents.append(groups)
        return stand_in(len(self._contents) - 1, sum(map(_size_of, groups)))

    def read(self, file: bytes, slots: Sequence[int], is_trusted: bool = False) -> list[Group]:
        groups = list(self._contents[number_of(file)])
        if [group.slot for group in groups] != list(slots):
            raise AssertionError("a file does not hold the groups of its slots")
        return groups


def stand_in(number: int, size: int) -> bytes:
    return _FILE.pack(number, size)


def number_of(file: bytes) -> int:
    return int(_FILE.unpack(file)[0])


def real_size(file: bytes) -> int:
    """The bytes that a simulated file stands for."""
    return int(_FILE.unpack(file)[1])


def _size_of(group: Group) -> int:
    tokens = len(group.prompt) * len(group.completions) + group.token_count
    return 4 * tokens + group.token_count * PROOF_SIZE // CHUNK_TOKENS
