"""Whether a run fits the trainer's devices, and what is left for its validator and evaluation."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import psutil
import torch
from msgspec.structs import replace as replace_field

from node.engines.choice import EngineChoice
from node.engines.torch.fitting import enough_for
from node.errors import UserError
from node.model.devices import best_device
from node.model.memory.budget import container_limit, free_on, overhead
from node.model.memory.needs import PROCESS_MEMORY, Needs
from node.model.memory.training import LearnerFootprint
from node.protocol.fields import MiB
from node.protocol.run import Precision, Recipe
from node.rewards.grading import memory_of_graders
from trainer.config import PROPOSED_RANK, Config, LoraConfig
from trainer.learner.ranks import count_ranks, device_of_rank
from trainer.learner.settings import training_load

VALIDATOR, EVALUATION = "the own validator", "the evaluation"
# The rest of a GPU is lost between the allocator's blocks.
_USABLE = 0.95
_MOST_RANKS = 1024
# Another process may start this much larger than the one that plans.
_LARGER_PROCESS = 256 * MiB

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Devices:
    """What the trainer has to train on.

    `memory` is the bytes that are free on each GPU, or else those of each machine. A machine has
    `local` ranks.
    """

    kind: torch.device
    memory: int
    ranks: int = 1
    local: int = 1
    swap: int = 0

    @staticmethod
    def here() -> "Devices":
        device = device_of_rank()
        ranks, local = count_ranks()
        if device.type == "mps":  # macOS makes room up to this by compressing other programs.
            return Devices(device, torch.mps.recommended_max_memory())
        if device.type != "cpu":
            return Devices(device, free_on(device), ranks, local)
        limit = container_limit()
        memory = int(min(psutil.virtual_memory().total, limit))
        swap = memory if psutil.MACOS else psutil.swap_memory().total  # macOS adds it as needed.
        return Devices(device, memory, ranks, local, int(min(swap, limit - memory)))

    @property
    def are_gpus(self) -> bool:
        return self.kind.type != "cpu"

    @property
    def usable(self) -> int:
        return int(self.memory * _USABLE) if self.are_gpus else self.memory

    @property
    def sharing(self) -> int:
        """The ranks that use each."""
        return 1 if self.are_gpus else self.local

    def describe(self) -> str:
        usable = f"{self.usable / 1e9:.1f}"
        if self.kind.type == "mps":
            return f"a Mac that lets its GPU use {usable}"
        return (
            f"a GPU that has {usable} free"
            if self.are_gpus
            else f"a machine that can hold {usable}"
        )

    def include(self, name: str) -> bool:
        """Whether a rank uses the memory of the device that --device calls so."""
        device = self.kind if name == "auto" else best_device(name)
        return device.type == self.kind.type and (device.index or 0) < self.local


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
    """A run on a rank's device, which co-located processes may share with that rank.

    The co-located processes are its own validator and its evaluation. Each is a process with a
    model, which computes as `engine` says.
    """

    def __init__(
        self,
        folder: Path,
        config: Config,
        work: Workload,
        devices: Devices,
        engine: EngineChoice,
        evaluates: bool,
    ) -> None:
        self._name = config.model
        self._devices = devices
        self._engine = engine
        self._config = config
        self._for = partial(
            MemoryPlan, folder, work=work, devices=devices, engine=engine, evaluates=evaluates
        )
        kind = devices.kind
        load = training_load(config, work.prompt, work.answer)
        self._learner = LearnerFootprint(folder, load, work.precision, kind)
        needs = Needs.of(folder, work.precision, kind, work.prompt + work.answer)
        is_present = {VALIDATOR: config.pool.own_validator, EVALUATION: evaluates}
        caches = {
            name: needs.cache if name == EVALUATION else 0
            for name, is_there in is_present.items()
            if is_there and devices.include(engine.device)
        }
        graders = 0 if kind.type == "cuda" else memory_of_graders(work.rewards)
        process = PROCESS_MEMORY
        if kind.type == "mps":  # Each is held to its share, which there covers its libraries too.
            process = overhead(kind) + graders + _LARGER_PROCESS
        whole = {name: process + needs.whole + cache for name, cache in caches.items()}
        #: What each co-located process takes of the device.
        self.colocated = {
            name: min(size, engine.max_memory or size) for name, size in whole.items()
        }
        smallest = min(needs.whole, needs.streamed) + max(caches.values(), default=0)
        self._least_limit = overhead(kind) + graders + smallest

    def parts(self, ranks: int | None = None) -> dict[str, int]:
        """Of the fullest device."""
        peak = self._learner.peak(ranks or self._devices.ranks)
        learning, frozen = "weights, gradients and moments", "the reference"
        if self._config.lora:
            learning, frozen = "the adapter, its gradients and its moments", "the base model"
        own = {
            learning: peak.state,
            frozen: peak.reference,
            "activations": peak.activations,
            "working copies and libraries": peak.copies + PROCESS_MEMORY,
        }
        sharing = self._devices.sharing
        return {what: size * sharing for what, size in own.items() if size} | self.colocated

    def spare(self, ranks: int | None = None) -> int:
        return self._devices.usable - sum(self.parts(ranks).values())

    def with_lora(self) -> "MemoryPlan":
        return self._for(replace_field(self._config, lora=LoraConfig(PROPOSED_RANK)))

    def spare_alone(self) -> int:
        """If there were no co-located processes."""
        return self.spare() + sum(self.colocated.values())

    def fewest_ranks(self) -> int | None:
        """On devices like these. A Mac's GPU is never one of several."""
        if self._devices.kind.type == "mps":
            return None
        counts = range(self._devices.sharing, _MOST_RANKS + 1, self._devices.sharing)
        return next((count for count in counts if self.spare(count) >= 0), None)

    def check(self, has_run: bool = False) -> None:
        """It only warns where swap would do, and of a run that `has_run` on shorter answers."""
        if self.colocated and (limit := self._engine.max_memory) and limit < self._least_limit:
            raise UserError(
                f"--max-memory {limit / 1e9:g} is too small for {' and '.join(self.colocated)}; "
                f"{enough_for(self._least_limit)} would do"
            )
        if self.spare() >= 0:
            return
        devices, parts = self._devices, self.parts()
        listed = ", ".join(f"{size / 1e9:.1f} for {what}" for what, size in parts.items())
        text = (
            f"training {self._name!r} takes {sum(parts.values()) / 1e9:.1f} GB on "
            f"{devices.describe()} ({listed}); {'; or '.join(self._advice())}"
        )
        peak = self._learner.peak(devices.ranks)
        needed = (peak.state + peak.reference) * devices.sharing if has_run else sum(parts.values())
        if needed > devices.usable + devices.swap:
            raise UserError(f"model: {text}")
        log.warning("%s", text)

    def choice_of(self, name: str, shares_spare: bool = True) -> EngineChoice:
        """Its limit on memory. It starts before the optimizer has its moments."""
        engine = self._engine
        if name not in self.colocated or not self._devices.are_gpus or self.spare() < 0:
            return engine
        share = self.colocated[name]
        if shares_spare:
            share += self.spare() // len(self.colocated)
        return replace(engine, max_memory=min(share, engine.max_memory or share))

    def _advice(self) -> list[str]:
        devices, advice = self._devices, []
        if ranks := self.fewest_ranks():
            where = "" if devices.are_gpus else f" on {ranks // devices.sharing} machines"
            advice.append(f"{ranks} ranks{where} would do, under torchrun")
        if not self._config.lora and (lora := self.with_lora()).spare_alone() >= 0:
            alone = "" if lora.spare() >= 0 else f", without {' and '.join(self.colocated)}"
            advice.append(f"an adapter would fit{alone}: add [lora] with rank = {PROPOSED_RANK}")
        left = self.spare_alone()
        if (
            self.colocated
            and (limit := left // len(self.colocated) // 10**8 * 10**8) > self._least_limit
        ):
            colocated = " and ".join(self.colocated)
            advice.append(f"pass --max-memory {limit / 1e9:g}, to stream the model for {colocated}")
        if self.colocated and left >= 0:
            settings = {VALIDATOR: "pool.own_validator = false", EVALUATION: "tasks.held_out = 0"}
            advice.append(f"set {' and '.join(settings[name] for name in self.colocated)}")
        return [*advice, "see docs/models-and-hardware.md for the settings that take less"]
