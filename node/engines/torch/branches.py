"""Samples while they are decoded. Those that agree so far are one branch, and are computed once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import torch

from node.engines.interface import Request
from node.proof.logprobs import pack_logprobs
from node.proof.rollouts import Completion
from node.protocol.observations import Observation, interleaved
from node.protocol.run import Sampling
from node.protocol.tasks import CHUNK_TOKENS

#: A token, and its log-probability.
Drawn = tuple[int, float]


def beside_logprobs(tokens: torch.Tensor, logprobs: torch.Tensor) -> torch.Tensor:
    """As `[draws, 2]`, so that one wait for the device brings both. Any token is exact in fp32."""
    return torch.stack((tokens.float(), logprobs), 1)


@dataclass(eq=False)
class Chunk:
    """The hidden states of one proof, until that is made. Branches share those before a fork."""

    states: list[torch.Tensor]
    proof: bytes = b""


@dataclass(eq=False)
class Branch:
    """The samples of one request that have drawn the same tokens so far.

    `samples` are places in the request's seeds. `states` are the hidden states that fill no chunk
    yet, in pieces of `[tokens, width]`. A trusted request keeps `logprobs` in their place.
    """

    ticket: int
    request: Request
    samples: list[int]
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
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
            logprobs=list(self.logprobs),
            states=list(self.states),
            chunks=list(self.chunks),
        )

    def forks(self, drawn: Iterable[Drawn], shares: bool) -> list[tuple["Branch", Drawn]]:
        """A branch for each different token that the samples drew, with that token.

        Unless it `shares`, each sample gets a branch of its own.
        """
        alike: dict[tuple[Drawn, int], list[int]] = {}
        for sample, token in zip(self.samples, drawn, strict=False):
            alike.setdefault((token, 0 if shares else sample), []).append(sample)
        forks = [self] if len(alike) == 1 else list(map(self.part, alike.values()))
        return [(fork, token) for fork, (token, _) in zip(forks, alike, strict=True)]

    def add(self, drawn: Sequence[Drawn], states: torch.Tensor) -> list[Chunk]:
        """Adds tokens and the states that they were drawn from. Returns the chunks that fill."""
        tokens = [token for token, _ in drawn]
        if not self.request.is_trusted:
            return self._add_proved(tokens, states)
        self.tokens += tokens
        self.logprobs += (logprob for _, logprob in drawn)
        return []

    def _add_proved(self, tokens: list[int], states: torch.Tensor) -> list[Chunk]:
        fitting = CHUNK_TOKENS - len(self.tokens) % CHUNK_TOKENS
        if len(tokens) > fitting:
            filled = self._add_proved(tokens[:fitting], states[:fitting])
            return filled + self._add_proved(tokens[fitting:], states[fitting:])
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

    def up_to_a_stop_string(self, drawn: list[Drawn]) -> list[Drawn]:
        """Those of some further tokens that it may keep."""
        if not (rule := self.request.stop_strings):
            return drawn
        seen = len(self.tokens)
        end = rule.end_of(self.tokens + [token for token, _ in drawn], self.turn_start, seen)
        return drawn[: end - seen] if end else drawn

    def goes_on(self, sampling: Sampling) -> bool:
        """Whether its turn does, after the token that it has just drawn."""
        rule, tokens = self.request.stop_strings, self.tokens
        if sampling.stops_at(tokens[-1]) or not self.tokens_left(sampling.max_tokens):
            return False
        return not (rule and rule.end_of(tokens, self.turn_start, seen=len(tokens) - 1))

    def tokens_left(self, max_tokens: int) -> int:
        """How many more it may draw before it ends, or its turn does."""
        left = max_tokens - self.length
        if most := self.request.turn_tokens:
            return min(left, most - (len(self.tokens) - self.turn_start))
        return left

    def completion(self) -> Completion:
        proofs = tuple(chunk.proof for chunk in self.chunks)
        logprobs = pack_logprobs(self.logprobs)
        return Completion(tuple(self.tokens), proofs, self.observations, logprobs=logprobs)
