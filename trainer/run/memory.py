"""Whether a run fits the trainer's devices, and what each of its processes may take of them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from msgspec.structs import replace as replace_field

from node.engines.choice import EngineChoice
from node.engines.torch.fitting import enough_for
from node.errors import UserError
from node.model.loading import empty_model, why_not_int4
from node.model.memory.budget import overhead
from node.model.memory.choosing import largest_model
from node.model.memory.devices import Devices
from node.model.memory.estimate import DeviceEstimate
from node.model.memory.needs import PROCESS_MEMORY
from node.model.memory.setup import PROPOSED_RANK, Setup
from node.protocol.fields import MiB
from node.protocol.run import Precision, Recipe
from node.rewards.grading import memory_of_graders
from trainer.config import Config, LoraConfig
from trainer.learner.ranks import count_ranks, device_of_rank
from trainer.learner.settings import training_load
from trainer.run.engines import Engines

MAIN, EVALUATION = "the process that checks and generates", "the evaluation in vLLM"
_MOST_RANKS = 1024
# Another process may start this much larger than the one that plans.
_LARGER_PROCESS = 256 * MiB

log = logging.getLogger(__name__)


def devices_here() -> Devices:
    return Devices.like(device_of_rank(), *count_ranks())


@dataclass(frozen=True)
class Workload:
    """What a run's recipe says of its memory. The lengths are the longest."""

    precision: Precision
    prompt: int
    answer: int
    rewards: Sequence[str] = ()

    @staticmethod
    def of(recipe: Recipe) -> "Workload":
        rewards = [each.reward for each in recipe.sources]
        return Workload(
            recipe.precision, recipe.longest_prompt, recipe.sampling.max_tokens, rewards
        )


class MemoryPlan:
    """A run on a rank's device, with `local` workers, which computes as `engine` says.

    One process usually does every job. Those that must have their own are `colocated` with it.
    """

    def __init__(
        self,
        folder: Path,
        config: Config,
        work: Workload,
        devices: Devices,
        engine: EngineChoice,
        evaluates: bool,
        local: int = 0,
    ) -> None:
        self._folder = folder
        self._config = config
        self._work = work
        self._devices = devices
        self._limit = engine.max_memory
        self._vary = partial(
            MemoryPlan, folder, work=work, engine=engine, evaluates=evaluates, local=local
        )
        # A sharded learner has no whole model to share, and a limit holds for a whole process.
        is_with_learner = devices.ranks == 1 and bool(config.lora or not engine.max_memory)
        self._engines = engines = Engines.arrange(engine, local, is_with_learner)
        generates = (evaluates and not engines.evaluation) or None in engines.workers
        serves = generates or config.pool.own_validator
        load = training_load(config, work.prompt, work.answer)
        kind = devices.kind
        self.estimate = DeviceEstimate(
            folder, load, work.precision, kind, serves and is_with_learner
        )
        needs = self.estimate.needs

        graders = 0 if kind.type == "cuda" else memory_of_graders(work.rewards)
        process = PROCESS_MEMORY
        if kind.type == "mps":  # Each is held to its share, which there covers its libraries too.
            process = overhead(kind) + graders + _LARGER_PROCESS
        self._worker = process + needs.generating
        whole = {}
        if serves and not is_with_learner:
            whole[MAIN] = self._worker if generates else process + needs.whole
        if evaluates and engines.evaluation:
            whole[EVALUATION] = self._worker
        self._is_beside = devices.include(engine.device)
        #: What each of those processes takes of the device.
        self.colocated = {
            name: min(size, self._limit or size) for name, size in whole.items() if self._is_beside
        }
        smallest = min(needs.whole, needs.streamed) + (needs.cache if generates else 0)
        self._least_limit = overhead(kind) + graders + smallest

    def parts(self, ranks: int | None = None) -> dict[str, int]:
        """Of the fullest device, at the least."""
        own = self.estimate.parts(ranks=ranks or self._devices.ranks)
        return {what: size * self._devices.sharing for what, size in own.items()} | self.colocated

    def spare(self, ranks: int | None = None) -> int:
        return self._devices.usable - sum(self.parts(ranks).values())

    def fewest_ranks(self) -> int | None:
        """On devices like these. A Mac's GPU is never one of several."""
        devices = self._devices
        if devices.kind.type == "mps":
            return None
        sharded = self._vary(self._config, devices=replace(devices, ranks=max(2, devices.ranks)))
        counts = range(max(2, devices.sharing), _MOST_RANKS + 1, devices.sharing)
        return next((count for count in counts if sharded.spare(count) >= 0), None)

    def check(self, has_run: bool = False) -> None:
        """It only warns where swap would do, and of a run that `has_run` on shorter answers."""
        if self.colocated and self._limit and self._limit < self._least_limit:
            raise UserError(
                f"--max-memory {self._limit / 1e9:g} is too small for "
                f"{' and '.join(self.colocated)}; {enough_for(self._least_limit)} would do"
            )
        if self.spare() >= 0:
            return
        devices, parts = self._devices, self.parts()
        listed = ", ".join(f"{size / 1e9:.1f} for {what}" for what, size in parts.items())
        text = (
            f"training {self._config.model!r} takes {sum(parts.values()) / 1e9:.1f} GB on "
            f"{devices.describe()} ({listed}); {'; or '.join(self._advice())}"
        )
        peak = self.estimate.learner.peak(devices.ranks)
        needed = (peak.state + peak.reference) * devices.sharing if has_run else sum(parts.values())
        if needed > devices.usable + devices.swap:
            raise UserError(f"model: {text}")
        log.warning("%s", text)

    def pass_tokens(self) -> int:
        """The most tokens in one of the learner's passes."""
        others = sum(self.colocated.values()) + self._own_workers() * self._worker
        memory = (self._devices.usable - others) // self._devices.sharing
        return self.estimate.pass_tokens(memory, self._devices.ranks)

    def engines(self) -> Engines:
        """On a GPU, each other process is held to its share, or its cache would take it all."""
        engines, devices = self._engines, self._devices
        learner = self.estimate.total(1, devices.ranks, self.pass_tokens()) * devices.sharing
        spare = devices.usable - learner - sum(self.colocated.values())
        workers = self._own_workers()
        if workers and spare < workers * self._worker:
            lack = (
                f"a further local worker needs about {self._worker / 1e9:.1f} GB, and "
                f"{max(0, spare) / workers / 1e9:.1f} are left"
            )
            if devices.are_gpus:
                raise UserError(f"{lack}; pass --local 1 with the torch engine, which needs none")
            log.warning("%s", lack)
        if not (devices.are_gpus and self._is_beside) or spare < 0:
            return engines
        extra = (spare - workers * self._worker) // max(1, len(self.colocated) + workers)

        def held(choice: EngineChoice, least: int | None) -> EngineChoice:
            if least is None:
                return choice
            return replace(choice, max_memory=min(least + extra, self._limit or least + extra))

        evaluation = engines.evaluation
        return replace(
            engines,
            main=held(engines.main, self.colocated.get(MAIN)),
            evaluation=evaluation and held(evaluation, self.colocated.get(EVALUATION)),
            workers=[each and held(each, self._worker) for each in engines.workers],
        )

    def _own_workers(self) -> int:
        """Those with a process of their own on this device."""
        return sum(map(bool, self._engines.workers)) if self._is_beside else 0

    def _advice(self) -> list[str]:
        devices, advice = self._devices, []
        if leaner := self._leaner():
            advice.append(leaner)
        if ranks := self.fewest_ranks():
            where = "" if devices.are_gpus else f" on {ranks // devices.sharing} machines"
            advice.append(f"{ranks} ranks{where} would do, under torchrun")
        if not self._config.lora or devices.ranks > 1:
            learner = self._vary(self._config, devices=devices, engine=EngineChoice(max_memory=1))
            limit = learner.spare() // 10**8 * 10**8
            if learner.colocated and limit > self._least_limit:
                advice.append(f"pass --max-memory {limit / 1e9:g}, to stream the copy that checks")
        if not leaner and devices.ranks == 1:
            setup = Setup(max_tokens=self._work.answer)
            if largest := largest_model(setup, self._work.precision, devices):
                advice.append(f"take a smaller model, up to {largest[0]}")
        return [*advice, "see docs/models-and-hardware.md for the settings that take less"]

    def _leaner(self) -> str | None:
        """What would make it fit: an adapter, or that on a base in 4 bits."""
        config = self._config
        adding = [] if config.lora else [f"[lora] with rank = {PROPOSED_RANK}"]
        adapted = replace_field(config, lora=config.lora or LoraConfig(PROPOSED_RANK))
        if adding and self._vary(adapted, devices=self._devices).spare() >= 0:
            return f"an adapter would fit: add {adding[0]}"
        outline = empty_model(self._folder, "bf16", torch.device("meta"), in_int4=False)
        if config.quantization or why_not_int4(outline):
            return None
        quantised = self._vary(replace_field(adapted, quantization="int4"), devices=self._devices)
        settings = " and ".join(['quantization = "int4"', *adding])
        return f"a base in 4 bits would fit: add {settings}" if quantised.spare() >= 0 else None
