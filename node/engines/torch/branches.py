"""Samples while they are decoded. Those that agree so far are one branch, and are computed once."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import torch

from node.engines.interface import Request
from node.proof.rollouts import Completion
from node.proof.toploc import prove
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

    `samples` are places in the request's seeds, and `states` those that fill no chunk yet.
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

    def extended(self, drawn: Iterable[int], state: torch.Tensor) -> list["Branch"]:
        """Add each sample's token, which gives a branch for each different one."""
        self.states.append(state)
        by_token: dict[int, list[int]] = {}
        for sample, token in zip(self.samples, drawn, strict=False):
            by_token.setdefault(token, []).append(sample)
        forks = [self] if len(by_token) == 1 else list(map(self.part, by_token.values()))
        for fork, token in zip(forks, by_token, strict=True):
            fork.tokens.append(token)
        return forks

    def close_chunk(self, has_ended: bool) -> list[Chunk]:
        """The chunk that is now due for a proof, if there is one."""
        if len(self.states) < (1 if has_ended else CHUNK_TOKENS):
            return []
        self.chunks.append(Chunk(self.states))
        self.states = []
        return self.chunks[-1:]

    def completion(self) -> Completion:
        proofs = tuple(chunk.proof for chunk in self.chunks)
        return Completion(tuple(self.tokens), proofs, self.observations)


def prove_chunks(chunks: list[Chunk]) -> None:
    """Gives each chunk its proof. Many at once cost little more than one."""
    proofs = prove([torch.stack(chunk.states) for chunk in chunks])
    for chunk, proof in zip(chunks, proofs, strict=True):
        chunk.proof = proof
        chunk.states = []
