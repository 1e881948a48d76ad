"""What a model's tokenizer and chat template say of all its conversations."""

from collections.abc import Collection
from datetime import datetime
from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from node.protocol.chat import THINK
from node.protocol.run import Sampling
from trainer.tasks.chat.probe import probe_thinking
from trainer.tasks.chat.template import ChatTemplate
from trainer.tasks.chat.thinking import thinking_of, turn_end, visible_tokens


class ChatFormat:
    """A model's tokenizer and chat template, with its marks of thinking and its stop tokens.

    `eos_tokens` are the generation config's. A template that prints a date takes `now`.
    """

    def __init__(
        self, tokenizer: Any, eos_tokens: Collection[int] = (), now: datetime | None = None
    ) -> None:
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
        self.tokenizer = tokenizer
        self.template = ChatTemplate(tokenizer, now or datetime.now())
        self.thinking = thinking_of(self.template)
        self.visible_tokens = visible_tokens(self.template, self.thinking)
        ends = (*eos_tokens, tokenizer.eos_token_id, turn_end(self.template, self.thinking))
        self.stop_tokens = {each for each in ends if each is not None}
        if self.template.source:
            added = tokenizer.backend_tokenizer.get_added_tokens_decoder()
            specials = {number for number, each in added.items() if each.special}
            probe_thinking(self.template, self.thinking, specials - self.visible_tokens)

    @property
    def stop_texts(self) -> set[str]:
        spelled = (self.tokenizer.decode([each]) for each in self.stop_tokens)
        return {each for each in spelled if each.strip()}

    def applied_to(self, sampling: Sampling) -> Sampling:
        return replace(
            sampling,
            stop=frozenset(self.stop_tokens),
            visible=frozenset(self.visible_tokens) or UNSET,
            thinking=UNSET if self.thinking == THINK else self.thinking,
        )
