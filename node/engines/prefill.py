"""One pass over known completions: what validating and training have in common."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from node.engines.model import logits_of
from node.engines.tree import TREE_TOKENS, grow_trees

# Logits are made this many at a time, so that memory does not grow as length x vocabulary.
_SLICE_LOGITS = 1 << 25

Sample = tuple[tuple[int, ...], tuple[int, ...]]  # prompt, completion


@dataclass(frozen=True)
class Prefill:
    """The completion tokens of some samples, laid end to end.

    Token i was predicted from `hidden[rows[i]]`. Samples share rows for as long as they agree.
    """

    numbers: list[int]
    lengths: list[int]
    tokens: torch.Tensor
    rows: torch.Tensor
    hidden: torch.Tensor

    def spread(self, values: Sequence[float], dtype: torch.dtype) -> torch.Tensor:
        """A value for each token, from a value for each sample of the whole call."""
        each = torch.tensor([values[number] for number in self.numbers], dtype=dtype)
        return each.repeat_interleave(torch.tensor(self.lengths)).to(self.tokens.device)

    def slices(self, vocabulary: int) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
        """Some hidden states, the indices of the tokens they predict, and those tokens' rows."""
        size = max(1, _SLICE_LOGITS // vocabulary)
        for index, hidden in enumerate(self.hidden.split(size)):
            inside = (self.rows // size == index).nonzero()[:, 0]
            yield hidden, inside, self.rows[inside] % size

    def log_probabilities(self, model: PreTrainedModel, temperature: float) -> torch.Tensor:
        """Of each token. The backward pass makes large slices again, so as not to keep them."""

        def pick(hidden: torch.Tensor, rows: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
            logits = logits_of(model, hidden).float() / temperature
            return logits.log_softmax(1)[rows, tokens]

        slices = list(self.slices(model.config.vocab_size))
        result = torch.empty(len(self.tokens), device=self.tokens.device)
        for hidden, inside, rows in slices:
            arguments = (hidden, rows, self.tokens[inside])
            if len(slices) > 1 and hidden.requires_grad:
                result[inside] = checkpoint(pick, *arguments, use_reentrant=False)
            else:
                result[inside] = pick(*arguments)
        return result


def prefill(
    model: PreTrainedModel, samples: Sequence[Sample], limit: int = TREE_TOKENS
) -> Iterator[Prefill]:
    # The last token predicts nothing that is needed.
    for tree in grow_trees([prompt + completion[:-1] for prompt, completion in samples], limit):
        numbers = list(tree.paths)
        completions = [samples[number][1] for number in numbers]
        nodes = [node for n in numbers for node in tree.paths[n][len(samples[n][0]) - 1 :]]
        needed, rows = torch.tensor(nodes, device=model.device).unique(return_inverse=True)
        yield Prefill(
            numbers,
            [len(completion) for completion in completions],
            torch.tensor([token for each in completions for token in each], device=model.device),
            rows,
            tree.run(model)[needed],
        )
