"""An uplink that its open transfers share equally."""

from sim.clock import Action, Clock


class Uplink:
    """Open transfers all advance alike, so one counter of bytes serves for them all."""

    def __init__(self, clock: Clock, rate: float) -> None:
        self.rate = rate
        self.sent = 0.0
        self._clock = clock
        self._each = self._since = 0.0
        self._open: dict[object, tuple[float, Action]] = {}
        self._plan = 0

    def __len__(self) -> int:
        return len(self._open)

    def start(self, name: object, size: int, done: Action) -> None:
        """All transfers have one size, so they end in the order in which they start."""
        self._advance()
        self._open[name] = (self._each + size, done)
        self._replan()

    def cancel(self, name: object) -> None:
        self._advance()
        self._open.pop(name, None)
        self._replan()

    def _advance(self) -> None:
        if self._open:
            sent = (self._clock.now - self._since) * self.rate
            self.sent += sent
            self._each += sent / len(self._open)
        self._since = self._clock.now

    def _replan(self) -> None:
        self._plan = plan = self._plan + 1
        if not self._open:
            return
        name, (end, done) = next(iter(self._open.items()))

        def finish() -> None:
            if self._plan == plan:
                self.cancel(name)
                done()

        self._clock.after(max(0.0, end - self._each) * len(self._open) / self.rate, finish)
