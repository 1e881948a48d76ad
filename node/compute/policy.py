"""The one copy of a model that a compute process holds, and the policy that is loaded into it."""

import gc
import logging
import math
from pathlib import Path

import torch
from tokenizers import Tokenizer
from transformers import PreTrainedModel

from node.bounded import keep_newest
from node.compute.grading import grading_tokenizer
from node.engines.choice import EngineChoice
from node.engines.interface import Engine
from node.engines.threads import leave_busy_cores_alone
from node.engines.torch.engine import TorchEngine
from node.engines.torch.fitting import fit_engine
from node.engines.vllm.engine import VllmEngine, VllmRefused
from node.engines.vllm.launch import uses_vllm
from node.environments.chat_codec import ChatCodec
from node.errors import UserError
from node.model.devices import best_device
from node.model.loading import build_model
from node.model.memory.budget import MemoryBudget, free_on
from node.model.memory.footprint import Footprint, pack_tokens
from node.model.memory.training import ADAPTER_BYTES
from node.protocol.run import Recipe, Sampling
from node.rewards.grading import memory_of_graders
from node.runtime.watchdog import starting_engine

# Prompts up to this many tokens take too little memory to be worth a second start.
_SHORT = 256

log = logging.getLogger(__name__)


class LoadedPolicy:
    """The model of a process, and its engines. A call names the folder of the policy that it wants.

    Jobs take turns. The samples of one stay in hand while another runs, even on another policy.
    Without `packs`, a CPU keeps no second copy of the weights for faster decoding.
    """

    tokenizer: Tokenizer

    def __init__(self, recipe: Recipe, choice: EngineChoice, packs: bool = True) -> None:
        self.recipe = recipe
        self._choice = choice
        self._packs = packs
        self._generates_with = choice.name
        self._longest_prompt = recipe.longest_prompt
        self._engines: dict[str, Engine] = {}
        self._loaded: dict[str, Path] = {}
        self._evaluating: Engine | None = None
        self._chat_codecs: dict[Sampling, ChatCodec] = {}
        # The torch engine's, once it has started.
        self._budget: MemoryBudget | None = None
        self._scoring_memory = 0

    def engine(self, folder: Path, evaluates: bool = False) -> Engine:
        """With this policy, and with room to go on. An evaluation has samples of its own."""
        if self._generates_with == "vllm" and "vllm" not in self._engines:
            self._start_vllm(folder)
        engine = self._ready(folder, self._generates_with, generates=True)
        if evaluates and isinstance(engine, TorchEngine):
            engine = self._evaluating = self._evaluating or engine.sibling()
        self.make_room(engine.wanted_memory)
        return engine

    def model(self, folder: Path) -> PreTrainedModel:
        """The model for prefills. One that is streamed needs the folder while it is used."""
        leave_busy_cores_alone()
        engine = self._ready(folder, "torch", generates=False)
        assert isinstance(engine, TorchEngine)
        self.make_room(self._scoring_memory)
        return engine.model

    def share_base(self, folder: Path) -> PreTrainedModel:
        """Loads a LoRA run's base whole, for a learner and for every other job of the process.

        A limit on memory then holds for the cache alone.
        """
        self._budget = MemoryBudget(best_device(self._choice.device), None)
        model = build_model(folder, self.recipe.precision, self._budget.device)
        free = free_on(model.device) - self.recipe.trained_parameters * ADAPTER_BYTES
        room = int(min(free, self._choice.max_memory or math.inf))
        self._keep("torch", TorchEngine(model, room, packs=False, longest=self._longest), folder)
        return model

    @property
    def budget(self) -> MemoryBudget:
        """The torch engine's. Ask for it only after `model`."""
        assert self._budget
        return self._budget

    def make_room(self, needed: float) -> bool:
        """Has the caches give way, unless this many bytes are free. Returns whether any did."""
        holding = [each for each in (*self._engines.values(), self._evaluating) if each]
        holding = [each for each in holding if each.has_cache]
        if not (needed and holding and self._budget and self._budget.free() < needed):
            return False
        for engine in holding:
            engine.set_aside()
        if self._budget.device.type != "cpu":  # Some drivers would swap, and never run out.
            torch.get_device_module(self._budget.device).empty_cache()
        return True

    def chat_codec(self, sampling: Sampling) -> ChatCodec:
        """A run's and its evaluation's are kept, since each holds a second tokenizer."""
        if sampling not in self._chat_codecs:
            self._chat_codecs[sampling] = ChatCodec(self.tokenizer, sampling)
            keep_newest(self._chat_codecs, 2)
        return self._chat_codecs[sampling]

    @property
    def _longest(self) -> int:
        return self._longest_prompt + self.recipe.sampling.max_tokens

    def expect_prompts(self, longest: int) -> None:
        """For a recipe that allows any prompt: memory is set aside only for those that come.

        A torch engine that was fitted to shorter ones is started again.
        """
        if "torch" not in self._engines or longest > self._longest_prompt:
            self._longest_prompt = min(max(longest * 5 // 4, _SHORT), self.recipe.longest_prompt)
            if self._engines.pop("torch", None):
                gc.collect()  # A model's hooks refer to it.

    def _ready(self, folder: Path, name: str, generates: bool) -> Engine:
        if name not in self._engines:
            self._start_torch(folder, generates)
        elif self._loaded.pop(name, None) != folder:  # A failed swap leaves neither's weights.
            self._engines[name].load(folder)
        self._loaded[name] = folder
        return self._engines[name]

    def _start_torch(self, folder: Path, generates: bool) -> None:
        recipe = self.recipe
        choice = self._choice
        # A recipe with no sources is `eval`'s, whose tasks may have any grader.
        graders = memory_of_graders([each.reward for each in recipe.sources] or ["math"])
        with starting_engine():
            budget = MemoryBudget(best_device(choice.device), choice.max_memory, graders)
            engine = fit_engine(
                folder, recipe.precision, budget, self._longest, generates, self._packs
            )
        self._budget = budget
        self._keep("torch", engine, folder)

    def _start_vllm(self, folder: Path) -> None:
        recipe = self.recipe
        choice = self._choice
        if not uses_vllm(folder, recipe.precision, choice):
            self._generates_with = "torch"
            return
        longest = recipe.longest_prompt + recipe.sampling.max_tokens
        try:
            with starting_engine():
                self._keep("vllm", VllmEngine(folder, recipe.precision, longest, choice), folder)
        except VllmRefused as refusal:
            if not choice.falls_back:
                raise UserError(f"{refusal}; --engine torch does without") from refusal
            log.warning("generating with torch, since %s", refusal)
            self._generates_with = "torch"
        gc.collect()  # What a failed start has left on the device.

    def _keep(self, name: str, engine: Engine, folder: Path) -> None:
        self.tokenizer = grading_tokenizer(folder, self.recipe.sampling)
        self._engines[name] = engine
        self._loaded[name] = folder
        if isinstance(engine, TorchEngine):
            device = engine.model.device
            footprint = Footprint.of(engine.model, device)
            tokens = max(self._longest, pack_tokens(device))
            self._scoring_memory = footprint.whole(tokens) - footprint.weights
