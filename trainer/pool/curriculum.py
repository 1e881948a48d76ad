"""Which tasks are drawn less often: those whose last group had no signal. No I/O."""

from node.bounded import keep_newest
from node.proof.rollouts import Group
from node.protocol.envelope import Signed
from node.protocol.manifest import MAX_DOWNWEIGHTED_SIZE, DownweightedTasks
from node.protocol.run import Run, recipe_of
from node.protocol.tasks import Draw
from trainer.pool.groups import PendingSubmission

# More than the oldest policy that a group may be of.
_REMEMBERED_POLICIES = 32


class Curriculum:
    """Draws a task only `weight` times as often while its last group had no signal.

    It does nothing unless the run's recipe `downweights_tasks`.
    """

    def __init__(self, run: Signed[Run], weight: float) -> None:
        self._run_id = run.digest
        self._recipe = recipe_of(run)
        self._weight = weight
        self._published: dict[str, DownweightedTasks] = {}
        self.is_used = bool(self._recipe.downweights_tasks)
        sources = self._recipe.sources if self.is_used else ()
        most = MAX_DOWNWEIGHTED_SIZE // max(1, len(sources))
        self._bits = [bytearray(min((each.count + 7) // 8, most)) for each in sources]

    def now(self) -> DownweightedTasks | None:
        """The tasks that are down-weighted now, for the next manifest."""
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
        """Go on from a manifest. Call it for each that is still in use, the newest last."""
        self.published(manifest, downweighted)
        if downweighted:
            self._bits = [*map(bytearray, downweighted.tasks)]

    def see(self, submission: PendingSubmission, group: Group) -> None:
        """Down-weight a group's task if it had no signal, and else give it its full weight."""
        downweighted = self._published.get(submission.manifest)
        if not downweighted:
            return
        draw = Draw(self._run_id, submission.invite, submission.step, group.slot)
        source, number = draw.place(self._recipe, downweighted)
        bits = self._bits[source]
        byte, bit = divmod(number, 8)
        if byte >= len(bits):
            return
        if group.has_signal:
            bits[byte] &= ~(1 << bit)
        else:
            bits[byte] |= 1 << bit
