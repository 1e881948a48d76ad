"""What a model wrote for one task on this machine alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from node.rewards.inputs import DecodedGroup

if TYPE_CHECKING:
    from node.proof.rollouts import Group


@dataclass(frozen=True)
class Sampled:
    """A task's completions, and the `prompt` that they follow, with its special tokens."""

    prompt: str
    group: DecodedGroup
    are_cut_off: Sequence[bool]
    #: The same as tokens, with no rewards.
    tokens: "Group"
