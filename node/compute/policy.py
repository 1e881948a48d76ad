"""The one policy that a compute process has loaded."""

from pathlib import Path

from tokenizers import Tokenizer
from transformers import PreTrainedModel

from node.engines.choice import EngineChoice
from node.engines.interface import Engine
from node.engines.memory.budget import Budget
from node.engines.memory.fitting import fit_engine
from node.engines.model import best_device
from node.engines.torch_engine import TorchEngine
from node.protocol.run import Recipe


class LoadedPolicy:
    """Each call names a policy's folder, and those weights are swapped in if need be."""

    tokenizer: Tokenizer

    def __init__(self, recipe: Recipe, choice: EngineChoice) -> None:
        self.recipe = recipe
        self._choice = choice
        self._engines: dict[str, Engine] = {}
        self._loaded: dict[str, Path] = {}

    def engine(self, folder: Path) -> Engine:
        return self._ready(folder, self._choice.name, generates=True)

    def model(self, folder: Path) -> PreTrainedModel:
        """For prefills. It may be streamed, and then needs the folder for as long as it is used."""
        engine = self._ready(folder, "torch", generates=False)
        assert isinstance(engine, TorchEngine)
        return engine.model

    def _ready(self, folder: Path, name: str, generates: bool) -> Engine:
        if name not in self._engines:
            self._engines[name] = self._start(folder, name, generates)
            self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        elif self._loaded.pop(name, None) != folder:  # A failed swap leaves neither's weights.
            self._engines[name].load(folder)
        self._loaded[name] = folder
        return self._engines[name]

    def _start(self, folder: Path, name: str, generates: bool) -> Engine:
        longest = self.recipe.longest_prompt + self.recipe.sampling.max_tokens
        if name == "torch":
            budget = Budget(best_device(self._choice.device), self._choice.max_memory)
            return fit_engine(folder, self.recipe.computes_in, budget, longest, generates)
        from node.engines.vllm_engine import VllmEngine

        return VllmEngine(folder, self.recipe.computes_in, longest, self._choice.tensor_parallel)
