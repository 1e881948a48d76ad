"""Makes cumulative deltas from policy 0, for late joiners that have the base model."""

import logging
from collections.abc import Callable

from msgspec.structs import asdict

from node.errors import NoRoom, Refused, Unavailable
from node.protocol.envelope import RunKey, Signed
from node.protocol.manifest import CumulativeDelta, Manifest
from node.swarm import Swarm
from node.transfer.checkpoints import Checkpoints
from trainer.publishing.base_model import BaseModelHistory
from trainer.publishing.manifests import describe

# To make one reads two checkpoints. That is done when the deltas since the last one have reached
# this share of a checkpoint and this share of the last one, and before peers can have dropped them.
_OF_A_CHECKPOINT = 0.03
_OF_THE_LAST = 0.5
_MOST_STEPS = 12

log = logging.getLogger(__name__)


class CumulativeDeltas:
    """Makes a cumulative delta whenever one is due. `announce` signs a head that names it."""

    def __init__(
        self,
        key: RunKey,
        swarm: Swarm,
        base_history: BaseModelHistory,
        checkpoints: Checkpoints,
        announce: Callable[[], None],
    ) -> None:
        self._key = key
        self._heads = swarm.heads
        self._store = swarm.store
        self._catalog = swarm.catalog
        self._base_history = base_history
        self._checkpoints = checkpoints
        self._announce = announce

    async def run(self) -> None:
        heads = self._heads
        await heads.first()
        while True:
            newest = heads.current.newest
            await self.make_if_due(self._catalog.manifests[newest.manifest])
            await heads.changes.until(lambda: heads.current.newest != newest)  # noqa: B023

    async def make_if_due(self, version: Signed[Manifest]) -> None:
        first = self._base_history.first()
        if not first or not self._is_due(version):
            return
        body = version.body
        use = self._checkpoints.use
        try:
            # Both stay in use meanwhile, which must not leave the next policy without room.
            self._store.check_room(2 * body.size)
            async with use(first.digest), use(version.digest) as folder:
                made = await describe(self._store, folder, body.epoch, body.step, first)
            cumulative_delta: Signed[Manifest] = self._key.sign(CumulativeDelta(**asdict(made)))
            self._store.put(cumulative_delta.raw)
        except (NoRoom, Unavailable, Refused, OSError) as error:
            log.debug("no cumulative delta for step %d: %s", body.step, error)
            return
        self._catalog.add(cumulative_delta)
        self._announce()

    def _is_due(self, version: Signed[Manifest]) -> bool:
        made = self._base_history.cumulative_deltas(version)
        step, size = (made[-1].to.step, made[-1].size) if made else (0, 0)
        since = [
            each.body for each in self._base_history.ancestry(version) if each.body.step > step
        ]
        enough = max(_OF_A_CHECKPOINT * version.body.size, _OF_THE_LAST * size)
        is_large = len(since) > 1 and sum(each.delta_size for each in since) >= enough
        return is_large or len(since) >= _MOST_STEPS
