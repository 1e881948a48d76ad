"""A plan under allowances that follow speed, beside the equal shares of the first release.

    .venv/bin/python benchmarks/equal_shares.py [PLAN] [SEEDS]

For the equal shares, every worker follows the head, and the trainer opens slots and says "busy" by
the first release's rules, which are written out below. All else is today's code on both sides.
"""

import dataclasses
import math
import sys
from unittest.mock import patch

from msgspec.structs import replace

from node.errors import Refused
from node.roles import outbox
from sim.plan.forecast import Pace, pace_of
from sim.plan.spec import PoolPlan, load_plan
from trainer.rollouts.intake import Intake
from trainer.rollouts.sharing.allowances import Allowances
from trainer.rollouts.slots import EVERYONE


def open_equally(self: Allowances) -> dict:
    shortfall, workers, slots = self._steps.shortfall(), self._pool.workers(), self._slots
    if self._jobs.groups >= max(64, 20 * self._groups_per_step):
        return {}

    def unfilled(step: int, key: str) -> int:
        return slots.allowed(EVERYONE, step) - slots.filled(key, step)

    someone_idle = any(not any(unfilled(step, key) for step in shortfall) for key in workers)
    for step, lacking in shortfall.items():
        promised = sum(unfilled(step, key) for key in workers)
        if step == self._steps.current and self._steps.is_awaited and someone_idle:
            promised = 0
        if workers and promised < lacking:
            more = (lacking / max(self._batches.signal_share, 0.05) - promised) / len(workers)
            slots.allow(EVERYONE, step, slots.allowed(EVERYONE, step) + math.ceil(more))
    return {}


def receive_or_refuse(self: Intake, submission, *more, receive=Intake.receive):
    key = submission.signer
    waiting = {each.submission for each in self._jobs if each.author == key}
    if not self.screen(submission) and len(waiting) >= (4 if self._pool.is_proven(key) else 2):
        raise Refused("busy", "this key's earlier submissions still await a verdict")
    return receive(self, submission, *more)


def equal_shares(plan: PoolPlan, seed: int) -> Pace:
    workers = tuple(replace(each, first_release=True) for each in plan.workers)
    with (
        patch.object(Allowances, "match", open_equally),
        patch.object(Intake, "receive", receive_or_refuse),
        patch.object(outbox, "_PASSING", ()),  # Such a worker threw its groups away.
    ):
        return pace_of(dataclasses.replace(plan, workers=workers), seed)


if __name__ == "__main__":
    plan = load_plan(sys.argv[1] if sys.argv[1:] else "paper")
    for seed in range(int(sys.argv[2]) if sys.argv[2:] else 3):
        for name, run in {"allowances": pace_of, "equal shares": equal_shares}.items():
            pace = run(plan, seed)
            print(
                f"seed {seed}, {name:<13}{pace.seconds_per_step / 60:6.1f} min a step, "
                f"learner busy {pace.learner_busy:.3f}, wasted {pace.wasted:.3f}",
                flush=True,
            )
