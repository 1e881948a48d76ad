"""A pipeline with a clock of its own, batches of two groups, and a certified validator."""

import random

from msgspec import UNSET
from msgspec.structs import replace

from node.proof.rollouts import Completion, Group
from node.protocol.envelope import Key
from node.protocol.peer import Hardware
from node.protocol.pool import Finding, Heartbeat, Submission, Verdict
from node.protocol.run import Policy, Run
from tests.support.network import RECIPE
from tests.support.tiny import tiny_config
from trainer.config import PoolConfig, VerificationConfig
from trainer.rollouts.jobs import Report
from trainer.rollouts.pipeline import build_pipeline

SIGNAL, NONE = (0.0, 1.0), (1.0, 1.0)


class Bench:
    def __init__(self, rules=None, pool=None, lot=None, requires=UNSET, **training):
        self.now = 0.0
        self.validator, self.verdicts = Key(), 0
        config = replace(tiny_config(**training), verification=VerificationConfig(**rules or {}))
        config = replace(config, pool=PoolConfig(**pool or {}))
        run, lot = (
            Key().sign(Run("test", "0" * 64, RECIPE, requires=requires)),
            lot or random.Random(0).random,
        )
        certified = [self.validator.public]
        vars(self).update(vars(build_pipeline(config, run, certified, lambda: self.now, 0, lot)))
        self.join("validator", self.validator, features=requires or ())
        self.publish()

    def join(
        self, role="inference", key=None, subnet="", sequence=1, rewards=("number",), features=()
    ):
        heartbeat = Heartbeat(sequence, "node", (role,), rewards, Hardware(1, 1), "", {}, features)
        self.pool.hear((key := key or Key()).sign(heartbeat), subnet)
        return key

    def member(self, key):
        return self.pool.members[key.public]

    def publish(self):
        step = len(self.steps.policies)
        self.steps.policies[step] = Policy(step, f"{step:064}")

    def open(self, idle=False):
        self.steps.is_awaited = idle
        return {each.step: (each.policy.step, each.slots) for each in self.steps.openings()}

    def submit(self, key, step, first, *rewards, policy=None):
        samples = (Completion((1, 2, 3), ()),) * 2
        groups = [Group(first + n, (1,), samples, each) for n, each in enumerate(rewards)]
        return self.hand_in(key, step, groups, policy)

    def hand_in(self, key, step, groups, policy=None):
        manifest = f"{self.batches.policy_for(step) if policy is None else policy:064}"
        body = Submission(
            step, manifest, groups[0].slot, len(groups), f"{self.now:064.0f}", ("number",)
        )
        return self.intake.receive(key.sign(body), b"", groups).outcome

    def judge(self, judgement="accepted", check="sampling", by=None, find=None):
        """Take one job, and return the keys that its verdict gets slashed."""
        by, slashed = by or self.validator, []
        self.verdicts += 1
        verdict = by.sign(Verdict(f"{self.verdicts:064}", ()))
        for pending in self.jobs.assign(by.public):
            if pending.holder == by.public:
                findings = tuple(map(find or (lambda _: Finding(judgement, check)), pending.groups))
                slashed += self.review.settle(pending, Report(None, verdict, findings))
        return [each.member.invite.key for each in slashed]

    def train(self, key):
        """Fill the current step from this key, and publish the next policy."""
        step = self.batches.step
        self.open()
        self.submit(key, step, 0, SIGNAL, SIGNAL)
        self.judge()
        self.batch, figures = self.steps.take_batch()
        self.publish()
        return figures

    def totals(self, key):
        return self.member(key).totals
