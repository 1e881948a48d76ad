"""One pass over known completions: what validating and training have in common."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from node.model.lm_head import has_plain_head, plain_scores
from node.model.loading import knows_attention, logits_of
from node.model.memory.footprint import logits_at_once, pack_tokens
from node.model.memory.stream import stream_of
from node.model.prefix_tree import Tree, grow_trees, pack_trees, paths_in, run_trees
from node.protocol.observations import Observation, interleaved

if TYPE_CHECKING:
    from node.proof.rollouts import Group


class Sample(NamedTuple):
    """One sequence for a pass.

    Only the `completion` is scored. An episode's `observations` lie between its tokens.
    """

    prompt: tuple[int, ...]
    completion: tuple[int, ...]
    observations: tuple[Observation, ...] = ()

    @property
    def length(self) -> int:
        observed = sum(len(each.tokens) for each in self.observations)
        return len(self.prompt) + len(self.completion) + observed


def samples_of(groups: Iterable["Group"]) -> list[Sample]:
    return [
        Sample(group.prompt, each.tokens, each.observations)
        for group in groups
        for each in group.completions
    ]


@dataclass(frozen=True)
class Prefill:
    """The completion tokens of some samples, laid end to end.

    Token i was predicted from `hidden[rows[i]]`. Samples share rows for as long as they agree.
    """

    pack: "Pack"
    tokens: torch.Tensor
    rows: torch.Tensor
    hidden: torch.Tensor

    def slices(self, vocabulary: int) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
        """Some hidden states, the indices of the tokens they predict, and those tokens' rows."""
        size = max(1, logits_at_once(self.hidden.device) // vocabulary)
        for index, hidden in enumerate(self.hidden.split(size)):
            inside = (self.rows // size == index).nonzero()[:, 0]
            yield hidden, inside, self.rows[inside] % size

    def scores(self, model: PreTrainedModel, temperature: float) -> torch.Tensor:
        """Two rows: each token's log-probability, and the entropy of what it was drawn from.

        The backward pass makes large slices again, so as not to keep them.
        """

        def pick(hidden: torch.Tensor, rows: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
            logits = logits_of(model, hidden).float()
            logs = (logits if temperature == 1 else logits / temperature).log_softmax(1)
            return torch.stack((logs[rows, tokens], -(logs.exp() * logs).sum(1)[rows]))

        slices = list(self.slices(model.config.vocab_size))
        if len(slices) > 1 and has_plain_head(model):
            if stream_of(model):
                logits_of(model, self.hidden[:1])  # Has the head's weights read.
            return plain_scores(model, self.hidden, self.rows, self.tokens, temperature)
        result = torch.empty(2, len(self.tokens), device=self.tokens.device)
        for hidden, inside, rows in slices:
            tokens = self.tokens[inside]
            if len(slices) > 1 and hidden.requires_grad:
                result[:, inside] = checkpoint(pick, hidden, rows, tokens, use_reentrant=False)
            else:
                result[:, inside] = pick(hidden, rows, tokens)
        return result


class Pack:
    """The samples of one forward pass, under their `numbers` in the whole call."""

    def __init__(self, trees: list[Tree], samples: Sequence[Sample]) -> None:
        self._trees = trees
        #: The tokens that go through the model.
        self.size = sum(len(tree.tokens) for tree in trees)
        paths = paths_in(trees)
        self.numbers = list(paths)
        self.lengths = [len(samples[number].completion) for number in self.numbers]
        self._tokens = [token for number in self.numbers for token in samples[number].completion]
        self._nodes: list[int] = []
        for number, path in paths.items():
            prompt, completion, observations = samples[number]
            _, places = interleaved(completion, observations)
            self._nodes += (path[len(prompt) - 1 + place] for place in places)

    def spread(
        self, values: Sequence[float], dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        """A value for each completion token, from a value for each sample of the whole call."""
        each = torch.tensor([values[number] for number in self.numbers], dtype=dtype)
        return each.repeat_interleave(torch.tensor(self.lengths)).to(device)

    def run(self, model: PreTrainedModel) -> Prefill:
        needed, rows = torch.tensor(self._nodes, device=model.device).unique(return_inverse=True)
        tokens = torch.tensor(self._tokens, device=model.device)
        return Prefill(self, tokens, rows, run_trees(model, self._trees)[needed])


def pack(samples: Sequence[Sample], tokens: int, enough: int | None = None) -> Iterator[Pack]:
    """Packs of at most `tokens`. Those of several trees have at most `enough`."""
    # The last token predicts nothing that is needed.
    sequences = [[*s.prompt, *interleaved(s.completion, s.observations)[0][:-1]] for s in samples]
    prompts = [len(each.prompt) for each in samples]
    for trees in pack_trees(grow_trees(sequences, tokens, prompts), min(tokens, enough or tokens)):
        yield Pack(trees, samples)


def prefill(model: PreTrainedModel, samples: Sequence[Sample]) -> Iterator[Prefill]:
    """Runs the samples, a pack at a time.

    A streamed model gets the same packs as a whole one, so their results are equal.
    """
    packs = pack(samples, pack_tokens(model.device) if knows_attention(model) else 0)
    if stream := stream_of(model):
        return stream.run((each.size, partial(each.run, model)) for each in packs)
    return (each.run(model) for each in packs)
