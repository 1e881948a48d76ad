"""How a run samples: where a completion ends, and which lengths it is asked for."""

import re
from collections.abc import Sequence

from msgspec import UNSET
from msgspec.structs import replace

from node.environments.chat_codec import continuation
from node.errors import UserError
from node.protocol.run import CandidateRule, Sampling, Target
from trainer.config import Config
from trainer.tasks.chat.format import ChatFormat
from trainer.tasks.problem import ProblemSet

_TURNS = 8


def sampling_for(
    config: Config, sets: Sequence[ProblemSet], chat: ChatFormat, context: int
) -> Sampling:
    """How a run of this config samples these sets. `context` is the model's, in tokens."""
    digits: set[int] = set()
    if all(each.digits_only for each in sets):
        vocabulary = chat.tokenizer.get_vocab()
        digits = {number for text, number in vocabulary.items() if re.fullmatch("[0-9]+", text)}
    usual = min(max(each.max_tokens for each in sets), context // 2)
    most = config.sampling.max_tokens or usual
    has_episodes = any(each.has_episodes for each in sets)
    rule = CandidateRule(config.sampling.top_k, config.sampling.top_p, config.sampling.min_p)
    sampling = Sampling(
        config.sampling.group_size,
        most,
        config.sampling.temperature,
        # A vocabulary with thousands of numbers is simply left to run to `max_tokens`.
        stop_unless=frozenset(digits if len(digits) <= 1024 else ()),
        eos_floor=config.verification.eos_floor,
        max_turns=(config.sampling.max_turns or _TURNS) if has_episodes else UNSET,
        max_turn_tokens=min(most, config.sampling.max_turn_tokens or most)
        if has_episodes
        else UNSET,
        candidate_rule=UNSET if rule == CandidateRule() else rule,
        stop_strings=config.sampling.stop or UNSET,
    )
    sampling = chat.applied_to(sampling)
    return replace(sampling, stop=frozenset()) if all(s.ignore_eos for s in sets) else sampling


def targets_for(config: Config, sampling: Sampling, chat: ChatFormat) -> tuple[Target, ...]:
    if max(config.length.targets, default=0) > sampling.max_tokens:
        raise UserError(f"length.targets must be within sampling.max_tokens, {sampling.max_tokens}")
    targets = []
    for tokens in config.length.targets:
        text = config.length.sentence.replace("{target}", str(tokens))
        sentence = continuation(chat.tokenizer.backend_tokenizer, text)
        if len(sentence) > 64:
            raise UserError("length.sentence is longer than 64 tokens")
        targets.append(Target(tokens, sentence))
    return tuple(targets)
