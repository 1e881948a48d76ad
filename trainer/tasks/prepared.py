"""What the daemon knows of a run's tasks, once they lie in pages on disk."""

import asyncio
from dataclasses import dataclass, field
from pathlib import Path

from node.protocol.assignments import Fetch
from node.protocol.run import Sampling, Source, Target
from node.protocol.tasks import Task


def answers_beside(pages: Path) -> Path:
    """The folder of the pages that no peer may get."""
    return pages.with_name("answers")


@dataclass(frozen=True)
class Tasks:
    """A run's tasks, once they are prepared. Each held-out one comes after its grader's name."""

    sources: tuple[Source, ...]
    held_out: list[tuple[str, Task]]
    sampling: Sampling
    targets: tuple[Target, ...]
    longest_prompt: int
    too_long: int
    gold_report: list[str]
    #: Where the owner grades: `sources` again, with a `GradingSpec` as the answer of each task.
    answers: tuple[Source, ...] = ()
    has_code: bool = False
    #: Whether the prompts hold a date. It is not stored.
    is_dated: bool = field(default=False, compare=False)

    def summary(self) -> list[str]:
        counts = ", ".join(f"{source.count} for {source.reward}" for source in self.sources)
        if self.answers:
            counts = f"{sum(source.count for source in self.sources)}, graded by the owner"
        lines = [f"tasks to train on: {counts}; held out: {len(self.held_out)}"]
        if self.too_long:
            lines.append(f"left out {self.too_long} tasks whose prompts are too long")
        return lines + self.gold_report


def reader_of(folder: Path) -> Fetch:
    """What fetches pages from this folder."""

    async def read(digest: str, _: int) -> bytes:
        return await asyncio.to_thread((folder / digest).read_bytes)

    return read
