"""A pipeline with a clock of its own, batches of two groups, and a certified validator."""

import itertools
import random
from functools import partial
from types import SimpleNamespace

from msgspec.structs import replace

from node.proof.rollouts import Completion, Group
from node.protocol.envelope import Key, Signed
from node.protocol.findings import Check, Finding
from node.protocol.peer import Hardware
from node.protocol.pool import Heartbeat, Submission, Verdict
from node.protocol.run import Policy, Run
from node.protocol.version import PROTOCOL
from tests.support.network import RECIPE
from tests.support.tiny import tiny_config
from trainer.config import PoolConfig, VerificationConfig
from trainer.pool.pipeline import Pipeline

SIGNAL, NONE = (0.0, 1.0), (1.0, 1.0)
OWNER, VALIDATOR = Key(bytes(32)), Key(bytes([1]) * 32)


class Bench:
    def __init__(
        self, rules=None, pool=None, rng=None, recipe=RECIPE, steps=10, own=(), **training
    ):
        self.now, self.validator, self.files = 0.0, VALIDATOR, {}
        #: What a node has unless told otherwise.
        self.graders = (recipe.sources[0].reward,)
        self.sequence = itertools.count(1).__next__
        config = tiny_config(steps, **training)
        config = replace(
            config,
            verification=VerificationConfig(**rules or {}),
            pool=PoolConfig(**{"public": True} | (pool or {})),
        )
        self.run = OWNER.sign(Run("test", "0" * 64, recipe))
        parts = (config, self.run, OWNER.seed, [VALIDATOR.public], lambda: self.now)
        self._build = partial(Pipeline, *parts, rng or random.Random(0).random, own)
        self.pipeline = self._build()
        self.join("validator", VALIDATOR)
        self.publish()

    def __getattr__(self, name):
        """The pipeline's parts."""
        return getattr(self.pipeline, name)

    def restart(self, database):
        """Go back to the database's commit, as a trainer does."""
        database.record(self.durable)
        policies = [p for step, p in self.steps.policies.items() if step <= database.progress.saved]
        self.pipeline = self._build()
        database.resume(
            self.pipeline, policies, SimpleNamespace(read=lambda n, *_, **__: self.files[n])
        )

    def join(
        self,
        role="inference",
        key=None,
        subnet="",
        sequence=None,
        rewards=None,
        protocol=PROTOCOL,
        setup=None,
    ):
        """It has passed its practice, unless it names a setup."""
        rewards = self.graders if rewards is None else rewards
        heartbeat = Heartbeat(
            sequence or self.sequence(),
            "node",
            (role,),
            rewards,
            Hardware(1, 1),
            "",
            {},
            protocol,
            setup or "",
        )
        member = self.pool.hear(Signed(b"", "", (key := key or Key()).public, heartbeat), subnet)
        if setup is None:
            member.practice(role, "").has_passed = True
        return key

    def wait(self, seconds):
        """Time passes, and every member that was alive stays so."""
        for key, member in self.pool.members.items():
            member.last_seen += seconds * self.pool.is_alive(key)
        self.now += seconds

    def member(self, key):
        return self.pool.members[key.public]

    def publish(self):
        step = max(self.steps.policies, default=-1) + 1
        self.steps.publish(Policy(step, f"{step:064}"))

    def open(self):
        """The head's open steps: each step's policy."""
        self.scheduler.match()
        return {each.step: each.policy.step for each in self.steps.open_steps()}

    def ask(self, *keys, at_once=256, made=None):
        """The lease of each, or None."""
        for key in keys:
            self.scheduler.ask(key.public, made or {}, at_once)
        given = self.scheduler.match()
        return [given.get(key.public) for key in keys]

    def submit(self, key, step, first, *rewards, **how):
        samples = (Completion((1, 2, 3), ()),) * 2
        groups = [Group(first + n, (1,), samples, each) for n, each in enumerate(rewards)]
        return self.hand_in(key, step, groups, **how)

    def fill(self, key, lease):
        return self.submit(
            key, lease.step, lease.slots.start, *[SIGNAL] * len(lease.slots), allow=False
        )

    def hand_in(self, key, step, groups, policy=None, allow=True, graders=None):
        """Unless told not to, it first allows the key these slots."""
        if allow:
            self.slots.allow(key.public, step, groups[-1].slot + 1)
        manifest = f"{self.batches.policy_for(step) if policy is None else policy:064}"
        body = Submission(
            step,
            manifest,
            groups[0].slot,
            len(groups),
            f"{self.now:064.0f}",
            graders or self.graders,
        )
        self.last = key.sign(body)
        file = self.last.digest.encode()
        self.files[file] = groups
        return self.intake.receive(self.last, file, groups).outcome

    def take_job(self, by=None):
        self.jobs.ask((by := by or self.validator).public)
        job = self.jobs.match().get(by.public, [])
        self.jobs._requests.remove(by.public)
        return job

    def answer(self, job, by, find):
        findings = tuple(tuple(map(find, each.groups)) for each in job)
        verdict = by.sign(Verdict(f"{self.sequence():064}", findings))
        self.strikes = self.verdicts.hear(job, None, verdict)
        return [each.member.invite.key for each in self.strikes if each.slashes]

    def judge(self, judgement="accepted", check="sampling", by=None, find=None):
        """Take jobs while there are any, and return the keys that the verdicts get slashed."""
        by, slashed = by or self.validator, []
        while job := self.take_job(by):
            slashed += self.answer(job, by, find or (lambda _: Finding(judgement, Check(check))))
        return slashed

    def train(self, key):
        """Fill the current step from this key, and publish the next policy."""
        self.submit(key, self.batches.step, 0, SIGNAL, SIGNAL)
        self.judge()
        self.batch, metrics = self.steps.take_batch()
        self.publish()
        return metrics

    def totals(self, key):
        return self.member(key).totals
