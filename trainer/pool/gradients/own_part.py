"""The samples that the owner's device takes of an update, a few at a time. No I/O."""

from collections.abc import Callable, Collection, Sequence

from trainer.pool.gradients.division import Pace
from trainer.pool.gradients.friends import Timings
from trainer.pool.gradients.tally import Tally

# Between two chunks, friends can be given what is left. Smaller ones would not fill a pass.
_CHUNK_TOKENS = 8192


class OwnPart:
    """What the device `holds`: the samples whose gradients it has summed, or is summing.

    It hands that sum in only when it must, since each one crosses from its process to the daemon.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self.timings = Timings()
        self.holds: list[int] = []
        self._clock = clock
        self._busy_until = 0.0
        self._tokens = 0
        self._seconds = 0.0

    @property
    def pace(self) -> Pace | None:
        """Its delay is what is left of the chunk in hand."""
        timed = self.timings.pace
        speed = self._tokens / self._seconds if self._seconds else 0.0
        if not (timed or speed):
            return None
        return Pace(timed.speed if timed else speed, max(0.0, self._busy_until - self._clock()))

    def next_chunk(
        self, tally: Tally, free: Sequence[int], contested: Collection[int], machines: int
    ) -> list[int]:
        """The first few of the `free` samples. None if what it holds must be handed in first.

        A late friend may yet deliver the `contested` ones, and would make a mixed sum useless.
        """
        if not free or not tally.wants(self.holds):
            return []
        if self.holds:
            takes_contested = self.holds[0] in contested
        else:
            takes_contested = all(place in contested for place in free)
        alike = [place for place in free if (place in contested) == takes_contested]
        enough = min(_CHUNK_TOKENS, sum(tally.costs) / (2 * machines))
        chunk: list[int] = []
        tokens = 0
        for place in alike:
            in_a_group = chunk and tally.samples[place].prompt is tally.samples[chunk[-1]].prompt
            if tokens >= (_CHUNK_TOKENS if in_a_group else enough):
                break
            chunk.append(place)
            tokens += tally.costs[place]
        return chunk

    def begin(self, tally: Tally, chunk: Sequence[int]) -> None:
        self.holds += chunk
        if pace := self.pace:
            self._busy_until = self._clock() + tally.cost_of(chunk) / pace.speed

    def end(self, tokens: int, seconds: float) -> None:
        self._busy_until = 0.0
        self._tokens += tokens
        self._seconds += seconds

    def end_update(self) -> None:
        if self._tokens:
            self.timings.note(self._tokens, self._seconds)
        self._tokens = 0
        self._seconds = 0.0
