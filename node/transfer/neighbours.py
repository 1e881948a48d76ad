"""Which peers a download watches. No I/O."""

from collections.abc import Collection

from node.net.peers import Peer, Peers
from node.transfer.schedule import Schedule

MAX_NEIGHBOURS = 16
_ROTATION_SECONDS = 2.0


class Neighbours:
    """The choice of the few peers whose offers a download follows."""

    def __init__(self, peers: Peers, schedule: Schedule, now: float) -> None:
        self._peers = peers
        self._schedule = schedule
        self._last_rotation = now

    def to_drop(self, watched: Collection[str], now: float) -> list[str]:
        """Now and then, half of those with nothing to give make room, or else the slowest two."""
        if len(watched) < MAX_NEIGHBOURS or now - self._last_rotation <= _ROTATION_SECONDS:
            return []
        self._last_rotation = now
        idle = [key for key in watched if not self._schedule.is_useful(key)]
        return idle[: len(idle) // 2] or sorted(watched, key=self._peers.ranking.speed)[:2]

    def to_add(self, watched: Collection[str]) -> list[Peer]:
        room = MAX_NEIGHBOURS - len(watched)
        if not room:
            return []
        # A few of those that have everything first, so that a crowd of newcomers is not alone.
        ordered = self._peers.owner() + self._peers.ready("relay")[:3] + self._peers.ready()
        return list({peer.key: peer for peer in ordered if peer.key not in watched}.values())[:room]
