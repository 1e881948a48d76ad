"""Takes the groups that wait for the owner's rewards to its grader, and then on to be checked."""

import asyncio

from node.protocol.assignments import Assignments
from node.runtime.concurrency import task_group
from trainer.grading import OwnerGrader
from trainer.pool.groups import FAILED_GRADING, Grading
from trainer.pool.jobs import Jobs, PendingGroups
from trainer.pool.triage import Triage
from trainer.service.owner import OwnerService


async def grade_submissions(
    grader: OwnerGrader, assignments: Assignments, jobs: Jobs, triage: Triage, service: OwnerService
) -> None:
    """Grade groups as they arrive, the most urgent first, until it is cancelled."""
    begun = set[PendingGroups]()

    async def grade(pending: PendingGroups) -> None:
        triage.graded(pending, await _gradings(grader, assignments, pending))
        begun.remove(pending)
        service.note_change()

    def next_one() -> PendingGroups | None:
        if len(begun) >= grader.parallel:
            return None
        return next((each for each in jobs.ungraded() if each not in begun), None)

    async with task_group() as group:
        while await service.changes.until(next_one):
            if pending := next_one():
                begun.add(pending)
                group.create_task(grade(pending))


async def _gradings(
    grader: OwnerGrader, assignments: Assignments, pending: PendingGroups
) -> list[Grading]:
    if not pending.submission.may_train:  # It can only earn credit, and its policy may be gone.
        return [FAILED_GRADING] * len(pending.groups)
    slots = [group.slot for group in pending.groups]
    work = await assignments.of(pending.submission.invite, pending.step, slots, pending.manifest)
    return await asyncio.gather(
        *(
            grader.grade(assignment.task, group, assignment.step)
            for assignment, group in zip(work, pending.groups, strict=True)
        )
    )
