"""TRL's `reward_funcs`, which may be reward models, as weighted functions."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

from intellect_node._errors import Error
from intellect_node._relay import Reward


def weighted_functions(given: Any, tokenizers: Any, args: Any) -> dict[Reward, float]:
    rewards = given if isinstance(given, list) else [given] if given is not None else []
    if not rewards:
        raise Error("reward_funcs is needed")
    if not isinstance(tokenizers, list):
        tokenizers = [None] * len(rewards) if tokenizers is None else [tokenizers]
    weights = args.reward_weights or [1.0] * len(rewards)
    for name, each in (("reward_weights", weights), ("reward_processing_classes", tokenizers)):
        if len(each) != len(rewards):
            raise Error(f"{name} has {len(each)} entries, and reward_funcs {len(rewards)}")
    found: dict[Reward, float] = {}
    for reward, tokenizer, weight in zip(rewards, tokenizers, weights, strict=True):
        is_model = isinstance(reward, str) or hasattr(reward, "save_pretrained")
        function = RewardModel(reward, tokenizer, args) if is_model else reward
        found[function] = found.get(function, 0.0) + float(weight)
    return found


class RewardModel:
    """A model that classifies sequences. Its first logit for a whole exchange is the reward."""

    def __init__(self, model: Any, tokenizer: Any, args: Any) -> None:
        transformers = import_module("transformers")
        if isinstance(model, str):
            loader = transformers.AutoModelForSequenceClassification
            model = loader.from_pretrained(model, num_labels=1).to(args.device)
        self.__name__ = model.name_or_path.rstrip("/").rpartition("/")[2] or "reward"
        self._model = model.eval()
        self._tokenizer = tokenizer or transformers.AutoTokenizer.from_pretrained(
            model.name_or_path
        )
        self._options = args.chat_template_kwargs or {}

    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any]) -> list[float]:
        return [self._score(a + b) for a, b in zip(prompts, completions, strict=True)]

    def _score(self, exchange: Any) -> float:
        tokenizer = self._tokenizer
        if not isinstance(exchange, str):
            exchange = tokenizer.apply_chat_template(exchange, tokenize=False, **self._options)
        tokens = tokenizer(exchange, return_tensors="pt", add_special_tokens=False)
        with import_module("torch").inference_mode():
            return float(self._model(**tokens.to(self._model.device)).logits[0, 0])
