"""What the rest of the program asks of an engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from node.proof.rollouts import Completion
from node.protocol.run import Sampling


@dataclass(frozen=True)
class Request:
    """One completion of `prompt` is wanted for each seed."""

    prompt: tuple[int, ...]
    seeds: tuple[int, ...]


class Engine(Protocol):
    def load(self, folder: Path) -> None:
        """Swap in the weights of another checkpoint of the same model."""

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        """Draw with `node.proof.sampling`, or greedily at temperature 0, and prove each result."""
