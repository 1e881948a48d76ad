"""What the rest of the program asks of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from node.proof.rollouts import Completion
from node.proof.stop_strings import StopStrings
from node.protocol.run import Sampling


@dataclass(frozen=True)
class Request:
    """A prompt, of which one completion is wanted for each seed.

    With `turn_tokens` each is an episode. It pauses at a stop token, after that many tokens of one
    turn, and when it has `max_tokens`, its observations included. A request that
    `is_trusted` gets its tokens' log-probabilities in place of proofs. An engine has no tokenizer,
    so a request brings the rule for its sampling's `stop_strings`.
    """

    prompt: tuple[int, ...]
    seeds: tuple[int, ...]
    turn_tokens: int | None = None
    is_trusted: bool = False
    stop_strings: StopStrings | None = None


@dataclass(frozen=True)
class Turn:
    """What a paused sample has just said. An observation must have fewer tokens than `room`."""

    ticket: int
    sample: int
    reply: tuple[int, ...]
    room: int


#: Gives the observation that follows a turn, or None to end that episode.
Respond = Callable[[Turn], tuple[int, ...] | None]


class Engine(ABC):
    """What generates completions. It takes requests while it decodes, and returns each as it ends.

    Tokens are drawn with `node.proof.sampling`, or greedily at temperature 0. All the requests
    that are in hand at one time have the same `Sampling`.
    """

    @abstractmethod
    def load(self, folder: Path) -> None:
        """Swap in another checkpoint of the same model. No request may be in hand."""

    @abstractmethod
    def capacity(self, sampling: Sampling, longest_prompt: int) -> int:
        """How many samples in hand keep it busy. More than these wait for their turn."""

    @abstractmethod
    def add(self, ticket: int, request: Request, sampling: Sampling) -> None:
        """Take a request in hand. `ticket` is the caller's name for the request."""

    @abstractmethod
    def advance(self) -> dict[int, list[Completion]]:
        """Decode one more token of each sample, or a few. Returns the requests that have ended."""

    @abstractmethod
    def turns(self) -> list[Turn]:
        """The turns that have ended since the last call. The other samples go on meanwhile."""

    @abstractmethod
    def resume(self, turn: Turn, observation: tuple[int, ...] | None) -> None:
        """Let that sample go on after the observation, or with None, end it."""

    @abstractmethod
    def clear(self) -> None:
        """Give up every request that is in hand."""

    @property
    def has_cache(self) -> bool:
        """Whether `set_aside` would free any memory."""
        return False

    @property
    def wanted_memory(self) -> int:
        """The bytes that the next `advance` will take, if it is to begin a cache."""
        return 0

    def set_aside(self) -> None:  # noqa: B027 (vLLM's cache is its own for good)
        """Free the cache for another job. The samples go on from where they are."""

    def generate(
        self, requests: Sequence[Request], sampling: Sampling, respond: Respond = lambda _: None
    ) -> list[list[Completion]]:
        """Run these requests from start to end. No other may be in hand."""
        ended: dict[int, list[Completion]] = {}
        try:
            for ticket, request in enumerate(requests):
                self.add(ticket, request, sampling)
            while len(ended) < len(requests):
                ended |= self.advance()
                for turn in self.turns():
                    self.resume(turn, respond(turn))
        finally:
            self.clear()
        return [ended[ticket] for ticket in range(len(requests))]
