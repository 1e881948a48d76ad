"""Stand-ins for groups and findings, with the sizes and the worth of real ones but no text."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import numpy as np

from node.proof.polynomial import TOP, encode, pack_witness
from node.proof.rollouts import Completion, Group
from node.protocol.findings import MAX_WITNESSES, Check, Finding
from node.protocol.pool import Invite
from node.protocol.tasks import CHUNK_TOKENS, PROOF_SIZE
from sim.virtual.spec import PoolPlan

# One chunk's top values, with their proof. Every honest sample and witness is made of them.
_INDICES, _BITS = np.arange(TOP), np.full(TOP, 0x3F80)
_PROOFS, _WITNESS = tuple(encode(_INDICES[None], _BITS[None])), pack_witness(_INDICES, _BITS)


class Blank(bytes):
    """A file that has a length and takes no memory."""

    size = 0

    def __len__(self) -> int:
        return self.size


@dataclass(frozen=True)
class PlannedGroup(Group):
    """`salt` is that of the invite it was drawn with. `flaw` is what a validator will find."""

    salt: str
    flaw: Finding | None

    @cached_property
    def token_count(self) -> int:
        return len(self.completions) * len(self.completions[0].tokens)

    @property
    def observed_count(self) -> int:
        return 0


def draw_group(
    plan: PoolPlan, rng: random.Random, slot: int, salt: str, flaw: Finding | None
) -> PlannedGroup:
    """Its samples have one length, as those of one prompt tend to."""
    work, sampling = plan.work, plan.sampling
    length = work.mean_tokens * rng.lognormvariate(-(work.spread**2) / 2, work.spread)
    tokens = cast(tuple[int, ...], range(min(sampling.max_tokens, max(1, round(length)))))
    has_signal = rng.random() < work.signal and not (flaw and flaw.check == Check.REWARD)
    rewards = (float(has_signal), *[0.0] * (sampling.group_size - 1))
    prompt = cast(tuple[int, ...], range(work.prompt_tokens))
    samples = (Completion(tokens, _PROOFS),) * sampling.group_size
    return PlannedGroup(slot, prompt, samples, rewards, salt, flaw)


def file_of(groups: Sequence[Group]) -> Blank:
    file = Blank()
    for group in groups:
        prompts = len(group.prompt) * len(group.completions)
        file.size += (
            4 * (prompts + group.token_count) + group.token_count * PROOF_SIZE // CHUNK_TOKENS
        )
    return file


def honest_finding(group: Group, invite: Invite) -> Finding:
    assert isinstance(group, PlannedGroup)
    if group.salt != invite.salt:
        return Finding("fraud", Check.ASSIGNMENT)
    witnesses = (_WITNESS,) * min(MAX_WITNESSES, len(group.completions))
    return group.flaw or Finding("accepted", witnesses=witnesses)
