"""A simulated machine's device, whose time its jobs share as those of a real one do."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from node.protocol.findings import Finding
from node.runtime.child import ChildFailed
from node.runtime.concurrency import loop_time
from sim.virtual.loop import spend
from sim.virtual.spec import Friends, Machines

# An urgent job that follows another within this time finds the cache given up already.
_BACK_TO_BACK_SECONDS = 1.0


@dataclass
class Device:
    """`flaw` gives what it lies with at the moment, if anything.

    Urgent jobs run in turn. What one takes from a turn of generating is made up for in the next.
    """

    rates: Machines
    flaw: Callable[[], Finding | None] = lambda: None
    #: `sim.virtual.faults` turns these two on and off.
    slowdown: float = 1.0
    is_failing: bool = False
    #: The tokens of the samples that are being generated.
    cached_tokens: float = 0.0

    def __post_init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._manifest = ""
        self._urgent_until = -_BACK_TO_BACK_SECONDS
        self._generating_until = 0.0
        self._owed = 0.0

    @property
    def is_shared(self) -> bool:
        return isinstance(self.rates, Friends)

    def load(self, folder: Path) -> float:
        """Returns the seconds that it takes."""
        is_new, self._manifest = folder.name != self._manifest, folder.name
        return self.rates.load_seconds if is_new else 0.0

    def speed(self, rate: float) -> float:
        """Raises as a child that has crashed does."""
        if self.is_failing:
            raise ChildFailed("the compute process was killed")
        return rate / self.slowdown

    def run_urgent(self, seconds: float) -> None:
        now, rates = loop_time(), self.rates
        interrupts = now > self._urgent_until + _BACK_TO_BACK_SECONDS
        if interrupts and isinstance(rates, Friends) and rates.gives_up_cache:
            self._owed += self.cached_tokens / rates.checks_per_second
        start = max(now, self._urgent_until)
        self._urgent_until = start + seconds
        self._owed += max(0.0, min(self._generating_until, self._urgent_until) - start)
        spend(self._urgent_until - now)

    def run_generating(self, seconds: float) -> None:
        now = loop_time()
        self._generating_until = max(now, self._urgent_until) + self._owed + seconds
        self._owed = 0.0
        spend(self._generating_until - now)
