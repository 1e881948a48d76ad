"""Prefix trees: many sequences in one forward pass, with each shared prefix computed once."""

from collections.abc import Iterator, Sequence

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import PreTrainedModel

from node.engines.model import hidden_states

# A tree's mask is dense, so its attention costs the square of this. A longer sequence gets a tree
# to itself, and that needs no mask.
TREE_TOKENS = 1024


class Tree:
    """`paths[i]` lists the nodes of the sequence numbered i, one for each of its tokens."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.paths: dict[int, list[int]] = {}
        self._parents: list[int] = []
        self._children: dict[tuple[int, int], int] = {}

    def add(self, number: int, sequence: Sequence[int], limit: int) -> bool:
        """Add a sequence, unless that would grow a tree that is in use past `limit` nodes."""
        path, node = [], -1
        for token in sequence:
            if (child := self._children.get((node, token))) is None:
                break
            path.append(node := child)
        new = len(sequence) - len(path)
        if new and self.tokens and len(self.tokens) + new > limit:
            return False
        for position in range(len(path), len(sequence)):
            self._parents.append(node)
            self._children[node, sequence[position]] = len(self.tokens)
            path.append(node := len(self.tokens))
            self.tokens.append(sequence[position])
            self.positions.append(position)
        self.paths[number] = path
        return True

    def run(
        self, model: PreTrainedModel, keep: list[tuple[torch.Tensor, torch.Tensor]] | None = None
    ) -> torch.Tensor:
        """Every node's final hidden state. Each layer's keys and values are appended to `keep`."""
        mask = self._mask(model.device)

        def attention(
            _: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
        ) -> torch.Tensor:
            if keep is not None:
                keep.append((key[0], value[0]))
            # Not `enable_gqa`: with a mask, or in fp32, CUDA then falls back to a quadratic kernel.
            repeats = query.shape[1] // key.shape[1]
            key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
            return scaled_dot_product_attention(
                query, key, value, attn_mask=mask, is_causal=mask is None, scale=scale
            )

        return hidden_states(model, self.tokens, self.positions, attention)

    def _mask(self, device: torch.device) -> torch.Tensor | None:
        """Lets each node see its ancestors and itself. None if the tree has no branch."""
        if self.positions[-1] == len(self.tokens) - 1:
            return None
        mask = torch.eye(len(self.tokens), dtype=torch.bool)
        rows = mask.numpy()
        for node, parent in enumerate(self._parents):
            if parent >= 0:
                rows[node] |= rows[parent]
        return mask.to(device)


def grow_trees(sequences: Sequence[Sequence[int]], limit: int = TREE_TOKENS) -> Iterator[Tree]:
    """Trees that together hold every sequence, each under its number in `sequences`."""
    tree = Tree()
    for number in sorted(range(len(sequences)), key=lambda number: tuple(sequences[number])):
        if not tree.add(number, sequences[number], limit):
            yield tree
            tree = Tree()
            tree.add(number, sequences[number], limit)
    if tree.paths:
        yield tree
