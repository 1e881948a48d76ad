"""Samples that wait for an observation, and the cache that is kept for them meanwhile."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from node.engines.interface import Turn
from node.engines.torch.branches import Branch
from node.engines.torch.rows import RowDecoder


@dataclass
class _Paused:
    """A branch between two turns.

    `held` is the decoder's number for all but its last token. Without it, it is prefilled.
    """

    branch: Branch
    held: int | None


class SuspendedSequences:
    """The branches that are between two turns.

    Each has one sample, since each has an environment of its own.
    """

    def __init__(self) -> None:
        self._paused: dict[tuple[int, int], _Paused] = {}
        self._resumed: list[_Paused] = []
        self._turns: list[Turn] = []
        self._decoder: RowDecoder | None = None

    def pause(self, rows: Sequence[tuple[Branch, int]], decoder: object, max_tokens: int) -> None:
        """Takes branches whose turn has ended, each with its row. Not every decoder keeps it."""
        alone = [(branch.part([sample]), row) for branch, row in rows for sample in branch.samples]
        for branch, _ in alone:
            sample = branch.samples[0]
            reply = tuple(branch.tokens[branch.turn_start :])
            self._paused[branch.ticket, sample] = _Paused(branch, None)
            self._turns.append(Turn(branch.ticket, sample, reply, max_tokens - branch.length))
        if alone and isinstance(decoder, RowDecoder):  # Last, since it may run out of memory.
            numbers = decoder.hold([row for _, row in alone])
            self._decoder = decoder
            for (branch, _), held in zip(alone, numbers, strict=True):
                self._paused[branch.ticket, branch.samples[0]].held = held

    def turns(self) -> list[Turn]:
        turns = self._turns
        self._turns = []
        return turns

    def resume(self, turn: Turn, observation: tuple[int, ...]) -> None:
        assert len(observation) < turn.room
        paused = self._paused.pop((turn.ticket, turn.sample))
        self._resumed.append(paused)
        paused.branch.observe(observation)

    def end(self, turn: Turn) -> Branch:
        paused = self._paused.pop((turn.ticket, turn.sample))
        self._let_go(paused)
        return paused.branch

    def take_resumed(self) -> tuple[dict[int, Branch], list[Branch]]:
        """Those that still have their cache, by its number, and the others."""
        resumed = self._resumed
        self._resumed = []
        kept = {each.held: each.branch for each in resumed if each.held is not None}
        return kept, [each.branch for each in resumed if each.held is None]

    def cached(self) -> list[Branch]:
        return [each.branch for each in self._holding()]

    def evict(self) -> Branch | None:
        """Gives up the cache of the one that has waited longest, if any has one."""
        paused = next(self._holding(), None)
        if paused is None:
            return None
        self._let_go(paused)
        return paused.branch

    def lose_caches(self) -> None:
        for each in self._holding():
            each.held = None
        self._decoder = None

    def _holding(self) -> Iterator[_Paused]:
        return (e for e in (*self._paused.values(), *self._resumed) if e.held is not None)

    def _let_go(self, paused: _Paused) -> None:
        if self._decoder and paused.held is not None:
            self._decoder.let_go(paused.held)
        paused.held = None
