"""A compute process as one of several users sees it, from its daemon. No torch.

The process does one call at a time. A gradient goes first, then checking, which a step may also be
waiting for, and then an evaluation. Generating fills the rest, in turns of a quarter of a second.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from node.compute.launch import Compute
from node.protocol.findings import Finding
from node.protocol.tasks import Assignment, GroupFile
from node.protocol.thresholds import Thresholds
from node.runtime.child import Child, ChildFailed

if TYPE_CHECKING:
    from node.proof.rollouts import Group

T = TypeVar("T")

# For this long, a job that only waits for graders or environments leaves the device to others.
_YIELD_SECONDS = 0.1


class Priority(IntEnum):
    """The lower goes first. A learner's calls have that of a gradient."""

    GRADIENT = 0
    CHECKING = 1
    EVALUATING = 2
    GENERATING = 3


@dataclass(frozen=True)
class ComputeUser:
    """One user's calls of a compute process, each of which waits for the more urgent ones."""

    compute: Compute
    claim: Callable[[], AbstractContextManager[None]]
    restart: Callable[[], None]

    @staticmethod
    def of(child: Child[T], part: Callable[[T], Compute], priority: Priority) -> "ComputeUser":
        """`part` leads from the child's object to its `Compute`."""
        compute = part(child.as_guest(priority))
        return ComputeUser(compute, partial(child.claim, priority), child.restart)

    def validate(
        self, folder: Path, files: list[GroupFile], thresholds: Thresholds, /
    ) -> list[list[Finding]]:
        """As `Checker.validate`, but it holds the device only for the prefill."""
        checker = self.compute.checker
        with self.claim():
            checker.begin(folder, files, thresholds)
            findings = checker.findings()
        while findings is None:
            time.sleep(_YIELD_SECONDS)
            findings = checker.findings()
        return findings

    async def evaluate(
        self, folder: Path, assignments: Sequence[Assignment], is_greedy: bool = True
    ) -> list["Group"]:
        """A group of each."""
        evaluator = self.compute.evaluator
        await asyncio.to_thread(evaluator.load, folder, is_greedy)
        entering = [dict(enumerate(assignments))]
        made: dict[int, Group] = {}
        while True:
            with self.claim():
                is_decoding = True
                while is_decoding:
                    ended = await asyncio.to_thread(evaluator.advance, entering)
                    if ended is None:
                        raise ChildFailed("the compute process has been restarted")
                    made |= ended
                    entering = []
                    is_decoding = await asyncio.to_thread(evaluator.is_decoding)
            if len(made) == len(assignments):
                return [made[ticket] for ticket in range(len(made))]
            await asyncio.sleep(_YIELD_SECONDS)
