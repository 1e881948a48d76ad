"""An owner and its friends in one process: real models, roles and RPCs, on a virtual clock.

Only the time that a device takes is made up, so that every run goes the same way.
"""

import asyncio
import copy
import itertools
import random
import shutil
from contextlib import asynccontextmanager, nullcontext

import torch
from msgspec.structs import replace

from node.compute.gradient_files import GradientFiles
from node.compute.launch import start_compute
from node.net.heads import Heads
from node.net.rpc import RpcClient
from node.proof.group_files import GroupFiles
from node.proof.logprobs import pack_logprobs
from node.proof.rollouts import Completion, Group
from node.protocol.envelope import Key, RunKey
from node.protocol.observations import Observation
from node.protocol.run import Head, Policy, Run
from node.roles.gradient_worker import GradientWorker
from node.roles.membership import Membership, NodeInfo
from node.runtime.concurrency import background, loop_time
from node.runtime.status import Status
from sim.virtual.loop import spend
from tests.support.lora import Adapted
from tests.support.tiny import write
from trainer.learner.learner import Learner
from trainer.metrics.gain import Gain
from trainer.pool.pipeline import Pipeline
from trainer.service.owner import OwnerService
from trainer.shared_step import SharedStep

TOKENS_A_SECOND = 10


def batch_of(seed, groups=4):
    """With samples of many lengths, some cut off, some stale, and some episodes."""
    rng = random.Random(seed)

    def tokens(least, most):
        return tuple(rng.choices(range(6), k=rng.randint(least, most)))

    def completion():
        observed = (Observation(2, tokens(1, 4)),) if rng.random() < 0.3 else ()
        return Completion(tokens(3, 14) + (6,) * (rng.random() < 0.8), (), observed)

    def group():
        made = tuple(completion() for _ in range(4))
        logs = pack_logprobs([-rng.uniform(1, 3) for each in made for _ in each.tokens])
        rewards = tuple(rng.random() for _ in made)
        return Group(0, tokens(3, 6), made, rewards, logprobs=logs if rng.random() < 0.7 else b"")

    return [group() for _ in range(groups)]


class Timed:
    """Stands before a learner or a friend's device, and makes its gradients take time."""

    def __init__(self, device):
        self.device = device
        self.slowdown = 1
        #: Called before each `add`, and with each gradient that is taken.
        self.before_adding = lambda: None
        self.spoil = lambda gradient: gradient

    def __getattr__(self, name):
        return getattr(self.device, name)

    def add(self, samples, *more):
        self.before_adding()
        self.device.add(samples, *more)
        seconds = self.slowdown * sum(len(each.tokens) for each in samples) / TOKENS_A_SECOND
        spend(seconds)
        return seconds

    def take(self):
        return self.spoil(self.device.take())

    def publish(self, folder):
        write(self.device, folder)

    def step(self, batch, folder):
        seconds = sum(each.token_count for each in batch) / TOKENS_A_SECOND
        spend(seconds)
        metrics = self.device.train(batch)
        self.publish(folder)
        return metrics | {"compute_seconds": seconds}


class Friend:
    """A member with a real device. `sends` is how often each of its RPCs reaches the owner."""

    def __init__(self, club, name):
        self.key = Key()
        self.sends = 1
        self.device = Timed(start_compute(club.recipe).gradients)
        self.caller = RpcClient(club.run, self.key, itertools.count().__next__, self)
        self._club = club
        self._status = Status(self.key.public, name, roles=("inference",))

    @property
    def member(self):
        return self._club.pipeline.pool.members[self.key.public]

    async def carry(self, rpc):
        await asyncio.sleep(0.01)
        answers = [self._club.service.answer(rpc.message) for _ in range(self.sends)]
        return rpc.read((await asyncio.gather(*answers))[0])

    async def run(self):
        club, status = self._club, self._status
        membership = Membership(self.caller, club.heads, status, NodeInfo())
        await membership.beat()
        role = GradientWorker(
            self.caller, status, club.heads, club, club.files, self.device, nullcontext
        )
        async with background(membership.keep_beating()):
            await role.run()


class Club:
    """An owner with `count` certified friends, and a `lone` learner that gets the same batches."""

    def __init__(self, tiny, root, count, audit_draw=lambda: 1.0, ranks=None, **settings):
        settings = {"groups_per_step": 4, "optimizer_steps": 1, "max_grad_norm": 1e6} | settings
        adapted = Adapted(tiny.folder, root, **settings)
        spec, config = adapted.lora_spec, adapted.config
        shutil.copy(tiny.folder / "tokenizer.json", spec.published)
        model = replace(tiny.recipe.model, quantization=config.quantization or None)
        self.recipe = replace(tiny.recipe, model=model, lora=spec.lora, precision=config.precision)
        self.lone, learner = (
            Learner(config, adapted.description, each, tiny.sampling, spec)
            for each in (None, ranks)
        )
        self.owner = Timed(learner)
        self._key = Key()
        self.run = self._key.sign(Run("club", "0" * 64, self.recipe))
        self.heads = Heads(self.run, is_listed=True)
        self.files = GradientFiles(self.recipe)
        self.friends = [Friend(self, f"friend-{number}") for number in range(count)]
        certified = [each.key.public for each in self.friends]
        self.pipeline = pipeline = Pipeline(config, self.run, b"", certified, loop_time, audit_draw)
        self.service = OwnerService(
            key=RunKey(self._key, self.run.digest),
            heads=self.heads,
            pipeline=pipeline,
            files=GroupFiles(self.recipe),
            save=lambda: None,
            on_strike=None,
        )
        self._shared = SharedStep(
            rules=config.training,
            sampling=tiny.sampling,
            learner=self.owner,
            claim=nullcontext,
            files=self.files,
            jobs=pipeline.gradients,
            service=self.service,
            gain=Gain(pipeline.pool, pipeline.batches, (), lambda: 0.0),
        )
        self.step = 0
        self.tasks = []
        self._root = root
        self._gradients = {self.lone: [], learner: []}
        for each in self._gradients:
            each._optimizer.register_step_pre_hook(self._noting(each))
        self._start_trained(learner)
        write(learner, root / self._manifest())

    @asynccontextmanager
    async def open(self):
        self._publish()
        self.tasks = [asyncio.create_task(each.run()) for each in self.friends]
        async with background(self._hand_out()):
            await asyncio.sleep(1)
            yield self
        for task in self.tasks:
            assert not task.done() or task.cancelled(), task.exception()
            task.cancel()

    async def take_step(self):
        """Returns its seconds, and how far its worst update's gradient is from the lone one's."""
        batch, began = batch_of(self.step), loop_time()
        self._make_alike()
        step, self.step = self.step, self.step + 1
        self.metrics = await self._shared.take(step, [], batch, self._root / self._manifest())
        seconds = loop_time() - began
        self.lone_metrics = self.lone.train(batch)
        self._publish()
        await asyncio.sleep(1)
        pairs = list(zip(*self._gradients.values(), strict=True))
        for seen in self._gradients.values():
            seen.clear()
        return seconds, max(float((found - lone).norm() / lone.norm()) for lone, found in pairs)

    def trained(self):
        return [each.member.totals.gradient_tokens for each in self.friends]

    def whole(self):
        return [self._manifest()]

    @asynccontextmanager
    async def use(self, digest):
        yield self._root / digest

    def _manifest(self):
        return f"{self.step:064x}"

    def _publish(self):
        policy = Policy(self.step, self._manifest())
        self.pipeline.steps.publish(policy)
        head = Head(self.step + 1, "running", policy, policy, public=True)
        self.heads.offer(self._key.sign(head, self.run.digest).raw)

    async def _hand_out(self):
        while True:
            self.service.hand_out()
            if not await self.service.changes.next(1.0):
                self.service.changes.notify()

    def _noting(self, learner):
        def note(*_):
            gradients = [each.grad.flatten().cpu() for each in learner.weights.values()]
            self._gradients[learner].append(torch.cat(gradients))

        return note

    @torch.no_grad()
    def _start_trained(self, learner):
        """So that both halves of the adapter, and the KL term, have gradients."""
        generator = torch.Generator().manual_seed(0)
        for name, weight in learner.weights.items():
            if "lora_B" in name:
                weight.copy_(0.01 * torch.randn(weight.shape, generator=generator))

    @torch.no_grad()
    def _make_alike(self):
        """Rounding must not add up over the steps."""
        for name, weight in self.owner.weights.items():
            self.lone.weights[name].copy_(weight)
        self.lone._optimizer.load_state_dict(copy.deepcopy(self.owner._optimizer.state_dict()))
