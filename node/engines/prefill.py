"""One pass over known completions: what validating and training have in common."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from node.engines.memory.footprint import logits_at_once, pack_tokens
from node.engines.memory.stream import stream_of
from node.engines.model import knows_attention, logits_of
from node.engines.tree import TREE_TOKENS, Tree, grow_trees, pack_trees, paths_in, run_trees

Sample = tuple[tuple[int, ...], tuple[int, ...]]  # prompt, completion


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
        """`[2, tokens]`: each token's log-probability, and the entropy of what it was drawn from.

        The backward pass makes large slices again, so as not to keep them.
        """

        def pick(hidden: torch.Tensor, rows: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
            logs = (logits_of(model, hidden).float() / temperature).log_softmax(1)
            return torch.stack((logs[rows, tokens], -(logs.exp() * logs).sum(1)[rows]))

        slices = list(self.slices(model.config.vocab_size))
        result = torch.empty(2, len(self.tokens), device=self.tokens.device)
        for hidden, inside, rows in slices:
            arguments = (hidden, rows, self.tokens[inside])
            if len(slices) > 1 and hidden.requires_grad:
                result[:, inside] = checkpoint(pick, *arguments, use_reentrant=False)
            else:
                result[:, inside] = pick(*arguments)
        return result


class Pack:
    """The samples of one forward pass, under their `numbers` in the whole call."""

    def __init__(self, trees: list[Tree], samples: Sequence[Sample]) -> None:
        self._trees = trees
        #: The tokens that go through the model.
        self.size = sum(len(tree.tokens) for tree in trees)
        paths = paths_in(trees)
        self.numbers = list(paths)
        self.lengths = [len(samples[number][1]) for number in self.numbers]
        self._tokens = [token for number in self.numbers for token in samples[number][1]]
        self._nodes = [node for n, path in paths.items() for node in path[len(samples[n][0]) - 1 :]]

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


def pack(samples: Sequence[Sample], tokens: int, tree_tokens: int = TREE_TOKENS) -> Iterator[Pack]:
    # The last token predicts nothing that is needed.
    sequences = [prompt + completion[:-1] for prompt, completion in samples]
    for trees in pack_trees(grow_trees(sequences, min(tokens, tree_tokens)), tokens):
        yield Pack(trees, samples)


def prefill(model: PreTrainedModel, samples: Sequence[Sample]) -> Iterator[Prefill]:
    """A streamed model gets the same packs as a whole one, so their results are equal."""
    packs = pack(samples, pack_tokens(model.device) * knows_attention(model))
    if stream := stream_of(model):
        return stream.run((each.size, partial(each.run, model)) for each in packs)
    return (each.run(model) for each in packs)
