"""Takes the groups that wait for the owner's rewards, and hands them on to the review."""

import asyncio
from collections.abc import Callable
from dataclasses import replace

from node.protocol.assignments import Assignments
from node.runtime.concurrency import Condition, task_group
from trainer.grading import OwnerGrader
from trainer.pool.groups import FAILED_GRADING, Grading
from trainer.pool.jobs import Jobs, PendingGroups
from trainer.pool.review import Review


async def grade_submissions(
    grader: OwnerGrader,
    assignments: Assignments,
    jobs: Jobs,
    review: Review,
    changes: Condition,
    save: Callable[[], None],
) -> None:
    """`changes` tells of new submissions, and hears of graded ones."""
    begun = set[PendingGroups]()

    async def score(pending: PendingGroups) -> list[Grading]:
        if not pending.submission.may_train:  # It can only earn credit, and its policy may be gone.
            return [FAILED_GRADING] * len(pending.groups)
        slots = [group.slot for group in pending.groups]
        work = await assignments.of(
            pending.submission.invite, pending.step, slots, pending.manifest
        )
        pairs = zip(work, pending.groups, strict=True)
        return await asyncio.gather(*(grader.grade(a.task, g, a.step) for a, g in pairs))

    async def grade(pending: PendingGroups) -> None:
        submission, found = pending.submission, await score(pending)
        graded = []
        for group, grading in zip(pending.groups, found, strict=True):
            graded.append(replace(group, rewards=grading.rewards))
            submission.parts[group.slot] = grading.parts
            submission.metrics[group.slot] = grading.metrics
        review.graded(pending, graded)
        begun.remove(pending)
        save()
        changes.notify()

    def next_one() -> PendingGroups | None:
        waiting = jobs.ungraded() if len(begun) < grader.parallel else []
        return next((each for each in waiting if each not in begun), None)

    async with task_group() as group:
        while await changes.until(next_one):
            if pending := next_one():
                begun.add(pending)
                group.create_task(grade(pending))
