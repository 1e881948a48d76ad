"""The one policy that a compute process has loaded."""

import gc
import logging
from pathlib import Path

from tokenizers import Tokenizer
from transformers import PreTrainedModel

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
from node.model.memory.budget import MemoryBudget
from node.protocol.run import Recipe, Sampling
from node.rewards.grading import memory_of_graders
from node.runtime.watchdog import starting_engine

# Prompts up to this many tokens take too little memory to be worth a second start.
_SHORT = 256

log = logging.getLogger(__name__)


class LoadedPolicy:
    """The engines of a process. A call names a policy's folder, whose weights are swapped in."""

    tokenizer: Tokenizer

    def __init__(self, recipe: Recipe, choice: EngineChoice) -> None:
        self.recipe = recipe
        self._choice = choice
        self._generates_with = choice.name
        self._longest_prompt = recipe.longest_prompt
        self._engines: dict[str, Engine] = {}
        self._loaded: dict[str, Path] = {}
        self._chat_codec: ChatCodec | None = None

    def engine(self, folder: Path) -> Engine:
        if self._generates_with == "vllm" and "vllm" not in self._engines:
            self._start_vllm(folder)
        return self._ready(folder, self._generates_with, generates=True)

    def model(self, folder: Path) -> PreTrainedModel:
        """The model for prefills. One that is streamed needs the folder while it is used."""
        leave_busy_cores_alone()
        engine = self._ready(folder, "torch", generates=False)
        assert isinstance(engine, TorchEngine)
        return engine.model

    def chat_codec(self, sampling: Sampling) -> ChatCodec:
        """The codec of the loaded policy. It is kept, since it holds a second tokenizer."""
        if not self._chat_codec or self._chat_codec.sampling != sampling:
            self._chat_codec = ChatCodec(self.tokenizer, sampling)
        return self._chat_codec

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
        longest = self._longest_prompt + recipe.sampling.max_tokens
        # A recipe with no sources is `eval`'s, whose tasks may have any grader.
        graders = memory_of_graders([each.reward for each in recipe.sources] or ["math"])
        with starting_engine():
            budget = MemoryBudget(best_device(choice.device), choice.max_memory, graders)
            engine = fit_engine(folder, recipe.precision, budget, longest, generates)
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
