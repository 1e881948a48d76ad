"""The limits on how many keys may be in the pool, in all and from one subnet. No I/O."""

from collections import Counter, OrderedDict
from collections.abc import Callable

from node.errors import Refused

MAX_MEMBERS = 20_000


class AdmissionLimits:
    """Counts the keys that hold a seat in the pool.

    A dead key keeps its seat until another needs one. `on_evicted` then hears of it.
    """

    def __init__(
        self, per_subnet: int, is_alive: Callable[[str], bool], on_evicted: Callable[[str], None]
    ) -> None:
        self._per_subnet = per_subnet
        self._is_alive = is_alive
        self._on_evicted = on_evicted
        # Each key's subnet. The key that was heard from longest ago comes first.
        self._seated: OrderedDict[str, str] = OrderedDict()
        self._banned: dict[str, str] = {}
        self._in_subnet: Counter[str] = Counter()

    def take(self, key: str, subnet: str, whether_or_not_full: bool = False) -> None:
        """Seat a key, at each heartbeat. Raises `Refused` if it has no seat and none is free."""
        if key in self._seated:
            self._seated.move_to_end(key)
        elif key not in self._banned:
            if not whether_or_not_full:
                self._make_room(subnet)
            self._seated[key] = subnet
            self._in_subnet[subnet] += 1

    def ban(self, key: str, subnet: str) -> None:
        """It goes on counting against its subnet, so a cheat cannot try key after key."""
        self.take(key, subnet, whether_or_not_full=True)
        self._banned[key] = self._seated.pop(key)

    def pardon(self, key: str) -> None:
        self._leave(self._banned.pop(key))

    def _make_room(self, subnet: str) -> None:
        while refusal := self._why_full(subnet):
            oldest = next(iter(self._seated), None)
            if oldest is None or self._is_alive(oldest):
                raise refusal
            self._leave(self._seated.pop(oldest))
            self._on_evicted(oldest)

    def _why_full(self, subnet: str) -> Refused | None:
        if len(self._seated) >= MAX_MEMBERS:
            return Refused("pool-full", f"the pool has its limit of {MAX_MEMBERS} members")
        if subnet and (count := self._in_subnet[subnet]) >= self._per_subnet:
            return Refused("subnet-full", f"{subnet} has {count} keys that are alive or slashed")
        return None

    def _leave(self, subnet: str) -> None:
        self._in_subnet[subnet] -= 1
        if not self._in_subnet[subnet]:
            del self._in_subnet[subnet]
