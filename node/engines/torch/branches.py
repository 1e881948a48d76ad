"""Samples while they are decoded. Those that agree so far are one branch, and are computed once."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import torch

from node.engines.interface import Request
from node.proof.rollouts import Completion
from node.protocol.observations import Observation, interleaved
from node.protocol.tasks import CHUNK_TOKENS


@dataclass(eq=False)
class Chunk:
    """The hidden states of one proof, until that is made. Branches share those before a fork."""

    states: list[torch.Tensor]
    proof: bytes = b""


@dataclass(eq=False)
class Branch:
    """The samples of one request that have drawn the same tokens so far.

    `samples` are places in the request's seeds. `states` are the hidden states that fill no chunk
    yet, in pieces of `[tokens, width]`.
    """

    ticket: int
    request: Request
    samples: list[int]
    tokens: list[int] = field(default_factory=list)
    states: list[torch.Tensor] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    observations: tuple[Observation, ...] = ()
    #: The tokens in those.
    observed: int = 0

    @property
    def length(self) -> int:
        """Of all that follows the prompt."""
        return len(self.tokens) + self.observed

    @property
    def turn_start(self) -> int:
        return self.observations[-1].after if self.observations else 0

    def sequence(self) -> tuple[int, ...]:
        return (*self.request.prompt, *interleaved(self.tokens, self.observations)[0])

    def observe(self, tokens: tuple[int, ...]) -> None:
        self.observations += (Observation(len(self.tokens), tokens),)
        self.observed += len(tokens)

    def part(self, samples: list[int]) -> "Branch":
        return replace(
            self,
            samples=samples,
            tokens=list(self.tokens),
            states=list(self.states),
            chunks=list(self.chunks),
        )

    def forks(self, drawn: Iterable[int], shares: bool) -> list[tuple["Branch", int]]:
        """A branch for each different token that the samples drew, with that token.

        Unless it `shares`, each sample gets a branch of its own.
        """
        alike: dict[tuple[int, int], list[int]] = {}
        for sample, token in zip(self.samples, drawn, strict=False):
            alike.setdefault((token, 0 if shares else sample), []).append(sample)
        forks = [self] if len(alike) == 1 else list(map(self.part, alike.values()))
        return [(fork, token) for fork, (token, _) in zip(forks, alike, strict=True)]

    def add(self, tokens: list[int], states: torch.Tensor) -> list[Chunk]:
        """Adds tokens and the states that they were drawn from. Returns the chunks that fill."""
        fitting = CHUNK_TOKENS - len(self.tokens) % CHUNK_TOKENS
        if len(tokens) > fitting:
            filled = self.add(tokens[:fitting], states[:fitting])
            return filled + self.add(tokens[fitting:], states[fitting:])
        self.tokens += tokens
        self.states.append(states)
        return self.close_chunk() if len(tokens) == fitting else []

    def close_chunk(self) -> list[Chunk]:
        """The chunk of the states that are in none yet, if there are any."""
        if not self.states:
            return []
        self.chunks.append(Chunk(self.states))
        self.states = []
        return self.chunks[-1:]

    def tokens_left(self, max_tokens: int) -> int:
        """How many more it may draw before it ends, or its turn does."""
        left = max_tokens - self.length
        if most := self.request.turn_tokens:
            return min(left, most - (len(self.tokens) - self.turn_start))
        return left

    def completion(self) -> Completion:
        proofs = tuple(chunk.proof for chunk in self.chunks)
        return Completion(tuple(self.tokens), proofs, self.observations)
