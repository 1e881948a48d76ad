"""Decoding on an NVIDIA GPU, where launching a kernel takes longer than running it.

The GPU takes several steps by itself. It draws each token, feeds it back and stops the rows that
end, and only then does the host read the results. A step's shapes depend on nothing but the number
of rows, which is rounded up to one of a few buckets, and each bucket's step is a CUDA graph.
"""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from node.engines.batch_size import bucket_of
from node.engines.torch.branches import Branch, Drawn, beside_logprobs
from node.engines.torch.cuda_graphs import StepGraphs
from node.engines.torch.rows import RowDecoder
from node.engines.torch.segments import SCRATCH, KvSegments
from node.engines.torch.split_attention import Contexts, Splits, kernel_problem
from node.model.attention import Rule
from node.model.devices import send
from node.model.loading import hidden_states, knows_attention, logits_of
from node.model.memory.needs import cache_type, head_width
from node.model.memory.stream import stream_of
from node.proof.sampling import draw_tokens
from node.protocol.run import Sampling
from node.runtime.watchdog import report_progress

#: The steps between two looks by the host. A row that ends idles for half of them, on average.
STEPS_AT_ONCE = 8
_NO_TOKEN = -1

log = logging.getLogger(__name__)


class Draws(NamedTuple):
    """How a row goes on: its last token, its seed, the tokens that it has drawn, and may yet."""

    token: int
    seed: int
    drawn: int
    left: int

    @staticmethod
    def of(branch: Branch, sampling: Sampling) -> "Draws":
        (sample,) = branch.samples
        left = branch.tokens_left(sampling.max_tokens)
        return Draws(branch.tokens[-1], branch.request.seeds[sample], len(branch.tokens), left)


def decodes_on_cuda(model: PreTrainedModel) -> bool:
    """Whether `CudaDecoder` can take this model.

    Its kernel has no cap on scores and no twin for AMD's cards, and a graph needs weights that
    stay in place.
    """
    config = model.config
    if model.device.type != "cuda" or torch.version.hip or not knows_attention(model):
        return False
    if getattr(config, "attn_logit_softcapping", None) or stream_of(model):
        return False
    heads = config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    dtype = cache_type(model.dtype, model.device)
    if problem := kernel_problem(heads, kv_heads, head_width(config), dtype, model.device):
        log.warning("decoding without torch's fused attention, which is slower: %s", problem)
    return not problem


class CudaDecoder(RowDecoder):
    """A decoder that draws its own tokens. Each of its rows is one sample.

    Its cache is made for `expected` tokens, and is not expected to hold more than `most`.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        sampling: Sampling,
        graphs: StepGraphs,
        expected: int,
        most: int,
    ) -> None:
        dtype = cache_type(model.dtype, model.device)
        self._cache = KvSegments(expected, most, dtype, model.device)
        super().__init__(model, self._cache, self._cache)
        self._sampling = sampling
        self._stops = _stop_table(sampling, model.config.vocab_size).to(model.device)
        self._graphs = graphs
        self._captured_size = 0

    def run(self, branches: Sequence[Branch]) -> tuple[list[list[Drawn]], torch.Tensor]:
        """Some more tokens of every row, up to the one that ends it.

        With them come the hidden states that they were drawn from, as `[rows, steps, width]`.
        """
        report_progress()  # A graph runs none of the hooks that would.
        draws = [Draws.of(each, self._sampling) for each in branches]
        steps = min(STEPS_AT_ONCE, max(each.left for each in draws))
        self._cache.reserve({row.added: row.added_length + steps for row in self._rows})
        if self._captured_size != self._cache.size:
            self._graphs.forget()
            self._captured_size = self._cache.size
        state = self._state(draws)
        results = [self._graphs.run(self._step, state) for _ in range(steps)]
        drawn, hidden = (torch.stack(each, 1)[: len(draws)] for each in zip(*results, strict=True))
        # Only the host can read a stop string. What a row drew after one is forgotten.
        tokens = [
            branch.up_to_a_stop_string([(int(t), logprob) for t, logprob in own if t != _NO_TOKEN])
            for branch, own in zip(branches, drawn.tolist(), strict=True)
        ]
        self._rows = [row.longer(len(own)) for row, own in zip(self._rows, tokens, strict=True)]
        return tokens, hidden

    def _state(self, draws: Sequence[Draws]) -> torch.Tensor:
        """All that a step needs to know, with a column for each row. `_step` names its lines."""
        start_of = self._cache.start_of
        columns = [
            (*own, start_of(row.prompt), start_of(row.added), row.prompt_length, row.length)
            for row, own in zip(self._rows, draws, strict=True)
        ]
        filler = (*Draws(token=0, seed=0, drawn=0, left=0), SCRATCH, SCRATCH, 0, 0)
        columns += [filler] * (bucket_of(len(columns)) - len(columns))
        return send(list(zip(*columns, strict=True)), self._model.device)

    def _step(self, state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """One token of each row. A row that has ended repeats its last step, to no effect."""
        token, seed, drawn, left, prompt_start, added_start, prompt_length, position = state
        contexts = Contexts(prompt_start, added_start, prompt_length, position + 1)
        hidden = self._forward(token, position, contexts)
        logits = logits_of(self._model, hidden)
        new, logprobs = draw_tokens(logits, self._sampling, seed, drawn)
        result = beside_logprobs(torch.where(left > 0, new, _NO_TOKEN), logprobs)
        left.sub_(1).masked_fill_(self._stops[new], 0)
        goes_on = left > 0
        token.copy_(torch.where(goes_on, new, token))
        drawn += goes_on
        position += goes_on
        return result, hidden

    def _forward(
        self, tokens: torch.Tensor, positions: torch.Tensor, contexts: Contexts
    ) -> torch.Tensor:
        places = contexts.added_start + positions - contexts.prompt_length
        splits: dict[int | None, Splits] = {}

        def attention(
            rule: Rule, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
        ) -> torch.Tensor:
            self._cache.write(rule.layer, places, key[0], value[0])
            if rule.window not in splits:
                splits[rule.window] = Splits(contexts, rule.window, query.shape[1], key.shape[1])
            cache = self._cache.of_layer(rule.layer)
            output = splits[rule.window].attend(query[0].transpose(0, 1), cache, rule.scale)
            return output.transpose(0, 1)[None]

        return hidden_states(self._model, tokens, positions, attention)


def _stop_table(sampling: Sampling, vocabulary: int) -> torch.Tensor:
    """`Sampling.stops_at` for every token."""
    table = torch.full((vocabulary,), bool(sampling.stop_unless))
    for token in sampling.stop | sampling.stop_unless:
        if token < vocabulary:
            table[token] = sampling.stops_at(token)
    return table
