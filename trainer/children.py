"""The compute processes that a trainer runs itself, beside its learner."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from node.compute.launch import Compute, start_compute
from node.engines.choice import EngineChoice
from node.protocol.peer import Role
from node.protocol.run import Recipe
from node.rewards.capabilities import Capabilities
from node.runtime.child import Child
from node.runtime.home import Home
from node.runtime.status import Status
from trainer.run.prepare import Engines
from trainer.service.own_members import OwnMember

# The learner comes first.
_WORKERS_NICE = 10


@dataclass(frozen=True)
class Children:
    """The evaluation has a process of its own, so that no job waits for it as long as a step."""

    validator: OwnMember
    workers: list[OwnMember]
    evaluator: Child[Compute]


@contextmanager
def start_children(
    home: Home, recipe: Recipe, engines: Engines, capabilities: Capabilities
) -> Iterator[Children]:
    with ExitStack() as stack:

        def start(engine: EngineChoice, generates: bool = False) -> Child[Compute]:
            nice = _WORKERS_NICE if generates else 0
            child = Child(start_compute, recipe, engine, capabilities, nice=nice, spins=generates)
            return stack.enter_context(child)

        def member(name: str, key_file: str, role: Role, engine: EngineChoice) -> OwnMember:
            key = home.load_key(key_file)
            status = Status(key.public, name, roles=(role,))
            return OwnMember(key, status, start(engine, generates=role == "inference"))

        yield Children(
            validator=member("own-validator", "validator-key", "validator", engines.validator),
            evaluator=start(engines.evaluation),
            workers=[
                member(f"local-{number}", f"local-{number}-key", "inference", engine)
                for number, engine in enumerate(engines.workers, 1)
            ],
        )
