"""Which tasks are drawn less often: those whose last group had no signal. No I/O."""

from node.bounded import keep_newest
from node.protocol.envelope import Signed
from node.protocol.manifest import MAX_RESTING_SIZE, Resting
from node.protocol.pool import Invite
from node.protocol.run import Run, recipe_of
from node.protocol.tasks import Draw

# More than the oldest policy that a group may be of.
_REMEMBERED_POLICIES = 32


class Curriculum:
    """It does nothing unless the run's recipe `rests_tasks`. `weight` is that of a resting task."""

    def __init__(self, run: Signed[Run], weight: float) -> None:
        self._run_id, self._recipe = run.digest, recipe_of(run)
        self._weight = weight
        self._published: dict[str, Resting] = {}
        self.is_used = bool(self._recipe.rests_tasks)
        sources = self._recipe.sources if self.is_used else ()
        most = MAX_RESTING_SIZE // max(1, len(sources))
        self._bits = [bytearray(min(-(-each.count // 8), most)) for each in sources]

    def now(self) -> Resting | None:
        """For the next manifest."""
        return Resting(self._weight, tuple(map(bytes, self._bits))) if self.is_used else None

    @property
    def share(self) -> float:
        resting = sum(int.from_bytes(bits).bit_count() for bits in self._bits)
        return resting / sum(source.count for source in self._recipe.sources)

    def published(self, manifest: str, resting: Resting | None) -> None:
        if resting:
            self._published[manifest] = resting
            keep_newest(self._published, _REMEMBERED_POLICIES)

    def resume(self, manifest: str, resting: Resting | None) -> None:
        """For each manifest that is still in use, the newest last."""
        self.published(manifest, resting)
        if resting:
            self._bits = [*map(bytearray, resting.tasks)]

    def see(self, invite: Invite, step: int, slot: int, manifest: str, has_signal: bool) -> None:
        if resting := self._published.get(manifest):
            sources = self._recipe.sources
            source, number = Draw(self._run_id, invite, step, slot).place(sources, resting)
            bits, (byte, bit) = self._bits[source], divmod(number, 8)
            if byte < len(bits):
                bits[byte] = bits[byte] & ~(1 << bit) | (not has_signal) << bit
