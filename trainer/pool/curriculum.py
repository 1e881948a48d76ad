"""Which tasks are drawn less often: those whose last group had no signal. No I/O."""

from node.bounded import keep_newest
from node.protocol.envelope import Signed
from node.protocol.manifest import MAX_DOWNWEIGHTED_SIZE, DownweightedTasks
from node.protocol.pool import Invite
from node.protocol.run import Run, recipe_of
from node.protocol.tasks import Draw

# More than the oldest policy that a group may be of.
_REMEMBERED_POLICIES = 32


class Curriculum:
    """Draws a task only `weight` times as often while its last group had no signal.

    It does nothing unless the run's recipe `downweights_tasks`.
    """

    def __init__(self, run: Signed[Run], weight: float) -> None:
        self._run_id, self._recipe = run.digest, recipe_of(run)
        self._weight = weight
        self._published: dict[str, DownweightedTasks] = {}
        self.is_used = bool(self._recipe.downweights_tasks)
        sources = self._recipe.sources if self.is_used else ()
        most = MAX_DOWNWEIGHTED_SIZE // max(1, len(sources))
        self._bits = [bytearray(min(-(-each.count // 8), most)) for each in sources]

    def now(self) -> DownweightedTasks | None:
        """For the next manifest."""
        return (
            DownweightedTasks(self._weight, tuple(map(bytes, self._bits))) if self.is_used else None
        )

    @property
    def share(self) -> float:
        downweighted = sum(int.from_bytes(bits).bit_count() for bits in self._bits)
        return downweighted / sum(source.count for source in self._recipe.sources)

    def published(self, manifest: str, downweighted: DownweightedTasks | None) -> None:
        if downweighted:
            self._published[manifest] = downweighted
            keep_newest(self._published, _REMEMBERED_POLICIES)

    def resume(self, manifest: str, downweighted: DownweightedTasks | None) -> None:
        """For each manifest that is still in use, the newest last."""
        self.published(manifest, downweighted)
        if downweighted:
            self._bits = [*map(bytearray, downweighted.tasks)]

    def see(self, invite: Invite, step: int, slot: int, manifest: str, has_signal: bool) -> None:
        if downweighted := self._published.get(manifest):
            sources = self._recipe.sources
            source, number = Draw(self._run_id, invite, step, slot).place(sources, downweighted)
            bits, (byte, bit) = self._bits[source], divmod(number, 8)
            if byte < len(bits):
                bits[byte] = bits[byte] & ~(1 << bit) | (not has_signal) << bit
