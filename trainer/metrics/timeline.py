"""When each step was being generated, validated, trained and broadcast."""

from typing import Literal

from node.bounded import keep_newest
from node.runtime.concurrency import loop_time

Phase = Literal["generation", "validation", "training", "broadcast"]
_MAX_SPANS = 96


class Timeline:
    """The spans of the last steps' phases, for the dashboard."""

    def __init__(self) -> None:
        #: By phase and step, its first and last moment on the monotonic clock.
        self.spans: dict[tuple[Phase, int], tuple[float, float]] = {}

    def begin(self, phase: Phase, step: int) -> None:
        """Only the first call for a phase and step counts."""
        now = loop_time()
        self.spans.setdefault((phase, step), (now, now))
        keep_newest(self.spans, _MAX_SPANS)

    def extend(self, phase: Phase, step: int, until: float | None = None) -> None:
        if span := self.spans.get((phase, step)):
            self.spans[phase, step] = (span[0], max(span[1], until or loop_time()))
