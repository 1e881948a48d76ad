"""A plan's trainer and machines on one virtual clock."""

import asyncio
import logging
import random
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from msgspec.structs import replace

from node.proof.polynomial import TOP
from node.protocol.assignments import Assignments
from node.protocol.envelope import NO_RUN, Key
from node.protocol.fields import Blob, encode
from node.protocol.pool import HEARTBEAT_SECONDS
from node.protocol.run import Lora, Model, Precision, Recipe, Run, Source
from node.protocol.tasks import Index, Page, Task
from node.runtime.concurrency import background
from sim.virtual.device import Device
from sim.virtual.gradients import PlannedGradientFiles
from sim.virtual.groups import PlannedFiles
from sim.virtual.lines import LATENCY_SECONDS, SharedLink
from sim.virtual.loop import run_virtually
from sim.virtual.machines import Behaviour, MachineSpec, VirtualMachine
from sim.virtual.oracle import Oracle
from sim.virtual.owner import OwnersHome, VirtualTrainer
from sim.virtual.signatures import free_signatures
from sim.virtual.spec import Machines, PoolPlan, Validators
from trainer.feed import Ending

T = TypeVar("T")

_PAGE = encode(Page((Task((0,), ""),)))
_INDEX = encode(Index(((0, Blob.of(_PAGE)),)))
# Two graders, so that a validator can lack one.
_SOURCES = tuple(Source(name, 1, 1, Blob.of(_INDEX)) for name in ("math", "code"))


class World:
    """Everything in one simulated run. Make it and use it within `simulate`."""

    trainer: VirtualTrainer

    def __init__(
        self, plan: PoolPlan, seed: int, heartbeat_seconds: float = HEARTBEAT_SECONDS
    ) -> None:
        self.plan = plan
        self.rng = random.Random(seed)
        self.heartbeat_seconds = heartbeat_seconds
        self.oracle = Oracle()
        #: By key, whether each is deaf. With none, machines reach the trainer directly.
        self.relays: dict[str, bool] = {}
        random.seed(seed)  # `Peers` shuffles with the shared generator.
        #: Asked after each RPC is handled, before its effects are saved.
        self.before_saving: Callable[[], None] = lambda: None

        owner, recipe = self.new_key(), _recipe_of(plan)
        self.run = owner.sign(Run("plan", NO_RUN, recipe))
        self.files = PlannedFiles(recipe)
        self.gradient_files = PlannedGradientFiles(recipe)
        self.assignments = Assignments(self.run.digest, recipe, _fetch)
        self.to_owner = SharedLink(plan.owner.megabits_down)
        self.from_owner = SharedLink(plan.owner.megabits)

        specs = [*self._specs()]
        certified = [spec.key.public for spec in specs if _is_certified(spec)]
        own = [spec.key.public for spec in specs if spec.is_own and spec.behaviour == "worker"]
        self.home = OwnersHome(owner, self.run, certified, own, Device(plan.owner.as_friend))
        self.machines = [VirtualMachine(spec, self) for spec in specs]
        self._copies = plan.owner.copies or plan.machines
        self._outcome: asyncio.Future[Ending] = asyncio.get_running_loop().create_future()
        self._tasks: set[asyncio.Task[None]] = set()

    def new_key(self) -> Key:
        return Key(self.rng.randbytes(32))

    def _specs(self) -> Iterator[MachineSpec]:
        plan = self.plan
        kinds: dict[Behaviour, Sequence[Machines]] = {
            "worker": plan.workers,
            "validator": plan.validators,
            "friend": plan.friends,
        }
        for behaviour, machines in kinds.items():
            for each in machines:
                yield from (MachineSpec(self.new_key(), behaviour, each) for _ in range(each.count))
        if plan.owner.local:
            yield MachineSpec(self.new_key(), "worker", plan.owner.as_friend, is_own=True)
        if plan.owner.checks_per_second:
            yield MachineSpec(self.new_key(), "validator", plan.owner.as_friend, is_own=True)

    def download_seconds(self, rates: Machines) -> float:
        """How long a delta takes to reach a machine: on its own line, or on the owner's."""
        work = self.plan.work
        megabits = 8e-6 * 2 * (work.adapter_parameters or work.parameters) * work.delta_share
        return megabits * max(1 / rates.megabits_down, self._copies / self.plan.owner.megabits)

    def start(self) -> None:
        self.start_trainer()
        for machine in self.machines:
            machine.start()

    async def until_ended(self, seconds: float) -> Ending | None:
        """None if the run has not ended in time. Raises whatever has crashed a real part."""
        await asyncio.wait([self._outcome], timeout=seconds)
        return self._outcome.result() if self._outcome.done() else None

    def start_trainer(self) -> None:
        self.trainer = VirtualTrainer(
            self.plan, self.home, self.files, self.gradient_files, self.rng, self.oracle
        )
        self.trainer.before_saving = lambda: self.before_saving()
        self._training = self.spawn(self._train(self.trainer))

    def kill_trainer(self) -> None:
        self.trainer.kill()
        self._training.cancel()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Start a task whose failure ends the simulation."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._note_end)
        return task

    async def _train(self, trainer: VirtualTrainer) -> None:
        try:
            async with background(self._spread_heads(trainer)):
                ending = await trainer.run()
        except Exception:
            if trainer.is_up:
                raise
        else:
            if trainer.is_up and not self._outcome.done():
                self._outcome.set_result(ending)

    async def _spread_heads(self, trainer: VirtualTrainer) -> None:
        heads, sequence = trainer.heads, -1
        while await heads.after(sequence):
            await asyncio.sleep(LATENCY_SECONDS)
            sequence = heads.sequence
            for machine in self.machines:
                if heads.signed and trainer.is_up and not machine.line.is_cut_off:
                    machine.heads.take(heads.signed)

    def _note_end(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if error and not self._outcome.done():
            self._outcome.set_exception(error)


def _recipe_of(plan: PoolPlan) -> Recipe:
    config, work = plan.config, plan.work
    model = Model("planned", NO_RUN, NO_RUN, int(work.parameters), 1, TOP)
    precision: Precision = "fp32" if config.precision == "fp32" else "bf16"
    recipe = Recipe(model, precision, plan.sampling, _SOURCES, work.prompt_tokens)
    if not (config.lora and work.adapter_parameters):
        return recipe
    lora = Lora(config.lora.rank, config.lora.alpha, (), int(work.adapter_parameters))
    return replace(recipe, lora=lora)


def _is_certified(spec: MachineSpec) -> bool:
    if isinstance(spec.rates, Validators):
        return spec.rates.certified
    return spec.behaviour != "worker"


def simulate(main: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that makes a `World`, in virtual time and with no log."""
    with free_signatures(), _silence():
        return run_virtually(main)


@contextmanager
def _silence() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable()
    try:
        yield
    finally:
        logging.disable(before)


async def _fetch(digest: str, _size: int) -> bytes:
    return _INDEX if digest == _SOURCES[0].index.digest else _PAGE
