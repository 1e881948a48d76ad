"""The jobs that a trainer does itself beside training, each in the process that `Engines` says."""

import asyncio
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from node.compute.launch import start_compute
from node.compute.sharing import ComputeUser, Priority
from node.engines.choice import EngineChoice
from node.protocol.peer import Role
from node.protocol.run import Recipe
from node.rewards.capabilities import Capabilities
from node.runtime.child import Child, ChildFailed
from node.runtime.home import Home
from node.runtime.status import Status
from trainer.run.engines import Engines
from trainer.run.launch import ModelProcess
from trainer.service.own_members import OwnMember

if TYPE_CHECKING:
    from node.compute.generator import Generator

# The learner comes first.
_WORKERS_NICE = 10
_TIMING_SECONDS = 2.0


@dataclass
class Children:
    """`timed` is the generator that shows how fast this machine would generate alone, if any."""

    validator: OwnMember
    workers: list[OwnMember]
    evaluator: ComputeUser
    timed: "Generator | None"
    #: In tokens a second, or 0 while it is not known.
    generating_speed: float = 0.0

    async def keep_timing(self) -> None:
        while self.timed:
            await asyncio.sleep(_TIMING_SECONDS)
            with suppress(ChildFailed):
                speed = await asyncio.to_thread(self.timed.speed)
                self.generating_speed = speed or self.generating_speed


@contextmanager
def start_children(
    home: Home,
    recipe: Recipe,
    engines: Engines,
    capabilities: Capabilities,
    learner: Child[ModelProcess],
) -> Iterator[Children]:
    with ExitStack() as stack:

        def start(engine: EngineChoice, nice: int = 0, spins: bool = False) -> partial[ComputeUser]:
            child = Child(start_compute, recipe, engine, capabilities, nice=nice, spins=spins)
            return partial(ComputeUser.of, stack.enter_context(child), lambda compute: compute)

        def member(name: str, key_file: str, role: Role, user: ComputeUser) -> OwnMember:
            key = home.load_key(key_file)
            return OwnMember(key, Status(key.public, name, roles=(role,)), user)

        if engines.is_with_learner:
            main = partial(ComputeUser.of, learner, lambda process: process.compute)
        else:
            main = start(engines.main, spins=None in engines.workers)
        evaluating = start(engines.evaluation) if engines.evaluation else main
        generating = [
            start(each, _WORKERS_NICE, True) if each else main for each in engines.workers
        ]
        evaluator = evaluating(Priority.EVALUATING)
        workers = [
            member(f"local-{n}", f"local-{n}-key", "inference", user(Priority.GENERATING))
            for n, user in enumerate(generating, 1)
        ]
        # A process that only evaluates is ended after each evaluation.
        timed = None if engines.evaluation else evaluator.compute.evaluator
        yield Children(
            validator=member(
                "own-validator", "validator-key", "validator", main(Priority.CHECKING)
            ),
            workers=workers,
            evaluator=evaluator,
            timed=workers[0].user.compute.generator if workers else timed,
        )
