"""What the daemon knows of a run's tasks, once they lie in pages on disk."""

from dataclasses import dataclass

from node.protocol.run import Sampling, Source, Target
from node.protocol.tasks import Task


@dataclass(frozen=True)
class Tasks:
    """Each held-out task comes after its reward function's name."""

    sources: tuple[Source, ...]
    held_out: list[tuple[str, Task]]
    sampling: Sampling
    targets: tuple[Target, ...]
    longest_prompt: int
    too_long: int
    gold_report: list[str]

    def summary(self) -> list[str]:
        counts = ", ".join(f"{source.count} for {source.reward}" for source in self.sources)
        lines = [f"tasks to train on: {counts}; held out: {len(self.held_out)}"]
        if self.too_long:
            lines.append(f"left out {self.too_long} tasks whose prompts are too long for the model")
        return lines + self.gold_report
