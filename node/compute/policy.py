"""The one policy that a compute process has loaded."""

from pathlib import Path

from tokenizers import Tokenizer
from transformers import PreTrainedModel

from node.engines.choice import EngineChoice
from node.engines.interface import Engine
from node.engines.model import best_device, build_model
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

    def engine(self, folder: Path, name: str | None = None) -> Engine:
        name = name or self._choice.name
        if name not in self._engines:
            self._engines[name] = self._start(folder, name)
            self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        elif self._loaded.pop(name, None) != folder:  # A failed swap leaves neither's weights.
            self._engines[name].load(folder)
        self._loaded[name] = folder
        return self._engines[name]

    def model(self, folder: Path) -> PreTrainedModel:
        engine = self.engine(folder, "torch")
        assert isinstance(engine, TorchEngine)
        return engine.model

    def _start(self, folder: Path, name: str) -> Engine:
        if name == "torch":
            return TorchEngine(
                build_model(folder, self.recipe.computes_in, best_device(self._choice.device))
            )
        from node.engines.vllm_engine import VllmEngine

        longest = self.recipe.longest_prompt + self.recipe.sampling.max_tokens
        return VllmEngine(folder, self.recipe.computes_in, longest, self._choice.tensor_parallel)
