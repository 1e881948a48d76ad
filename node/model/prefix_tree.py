"""Prefix trees: many sequences in one forward pass, with each shared prefix computed once.

Several trees may be packed into one pass. Attention then runs on each tree by itself: under one
mask if its branches are short, and otherwise on one branch after another.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from transformers import PreTrainedModel

from node.model.attention import Attention, Rule, attend_in_line, attend_in_tree, with_all_heads
from node.model.devices import count_new_shapes, send
from node.model.loading import hidden_states, knows_attention, run_body
from node.runtime.watchdog import report_progress

# A tree's mask is dense, so its attention costs the square of this. A larger tree has none.
TREE_TOKENS = 1024
# A token through the layers costs about as much as this many more entries of the mask ...
_TOKEN_COST = 1024
# ... and one more call of the attention's kernel as much as this many.
_CALL_COST = 1 << 14
_SMALL_TREE = 128
# A shorter prompt saves less than its keys cost to copy for each branch.
_SHORTEST_STEM = 32
# Those copies take memory, so they may be this many times the tokens of a pass.
_MOST_COPIED = 2


class Tree:
    """Sequences whose shared prefixes are stored once.

    `paths[i]` lists the nodes of the sequence numbered i, one for each of its tokens.
    """

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.paths: dict[int, list[int]] = {}
        self._parents: list[int] = []
        self._children: dict[tuple[int, int], int] = {}
        #: For each sequence that brought new nodes, its path and how many at its end they are.
        self.branches: list[tuple[list[int], int]] = []

    def add(self, number: int, sequence: Sequence[int], limit: int, prompt: int = 0) -> bool:
        """Add a sequence, unless it shares too little, or would grow the tree past `limit`.

        It is always enough to share its first `prompt` tokens.
        """
        path = []
        node = -1
        for token in sequence:
            child = self._children.get((node, token))
            if child is None:
                break
            node = child
            path.append(node)
        new = len(sequence) - len(path)
        size = len(self.tokens) + new
        worth_it = size <= _SMALL_TREE or len(path) * _TOKEN_COST >= new * len(self.tokens)
        is_masked = worth_it and size <= TREE_TOKENS
        copied = len(sequence) + sum(len(each) for each, _ in self.branches)
        is_fanned = _SHORTEST_STEM <= prompt <= len(path) and copied <= _MOST_COPIED * limit
        if new and self.tokens and (size > limit or not (is_masked or is_fanned)):
            return False
        for position in range(len(path), len(sequence)):
            self._parents.append(node)
            self._children[node, sequence[position]] = len(self.tokens)
            node = len(self.tokens)
            path.append(node)
            self.tokens.append(sequence[position])
            self.positions.append(position)
        self.paths[number] = path
        if new:
            self.branches.append((path, new))
        return True

    @property
    def has_branches(self) -> bool:
        return self.positions[-1] != len(self.tokens) - 1

    def attention(self, device: torch.device) -> Attention:
        """The attention for this tree alone. Keys and values may have fewer heads than queries."""
        size = len(self.tokens)
        apart = sum(new * len(p) + _CALL_COST for p, new in self.branches)
        if not self.has_branches:
            return lambda rule, *inputs: attend_in_line(rule, *with_all_heads(*inputs))
        if size <= TREE_TOKENS and size**2 <= apart:
            mask = self.mask(device)
            return lambda rule, *inputs: attend_in_tree(rule, *with_all_heads(*inputs), mask)
        seen = send([node for path, _ in self.branches for node in path], device)
        lengths, news = zip(*((len(path), new) for path, new in self.branches), strict=True)

        def by_branch(
            rule: Rule, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
        ) -> torch.Tensor:
            _, key, value = with_all_heads(
                query, key.index_select(2, seen), value.index_select(2, seen)
            )
            branches = zip(
                query.split(news, 2), key.split(lengths, 2), value.split(lengths, 2), strict=True
            )
            return torch.cat([attend_in_line(rule, q, k, v) for q, k, v in branches], 2)

        return by_branch

    def mask(self, device: torch.device) -> torch.Tensor:
        """Lets each node see its ancestors and itself."""
        mask = torch.eye(len(self.tokens), dtype=torch.bool)
        rows = mask.numpy()
        for node, parent in enumerate(self._parents):
            if parent >= 0:
                rows[node] |= rows[parent]
        return mask.to(device, non_blocking=device.type == "cuda")


def grow_trees(
    sequences: Sequence[Sequence[int]], limit: int = TREE_TOKENS, prompts: Sequence[int] = ()
) -> Iterator[Tree]:
    """Trees that together hold every sequence, each under its number in `sequences`.

    `prompts` may give the length of each one's prompt.
    """
    tree = Tree()
    for number in sorted(range(len(sequences)), key=lambda number: tuple(sequences[number])):
        report_progress()
        if not tree.add(number, sequences[number], limit, prompts[number] if prompts else 0):
            yield tree
            tree = Tree()
            tree.add(number, sequences[number], limit)
    if tree.paths:
        yield tree


def pack_trees(trees: Iterable[Tree], limit: int) -> Iterator[list[Tree]]:
    """Packs of at most `limit` nodes, in order. A larger tree is a pack by itself."""
    pack: list[Tree] = []
    for tree in trees:
        if pack and sum(len(each.tokens) for each in (*pack, tree)) > limit:
            yield pack
            pack = []
        pack.append(tree)
    if pack:
        yield pack


def paths_in(trees: Sequence[Tree]) -> dict[int, list[int]]:
    """For each sequence's number, its rows in the output of `run_trees`."""
    starts = accumulate((len(tree.tokens) for tree in trees), initial=0)
    return {
        number: [start + node for node in path]
        for start, tree in zip(starts, trees, strict=False)
        for number, path in tree.paths.items()
    }


def run_trees(
    model: PreTrainedModel,
    trees: Sequence[Tree],
    keep: Callable[[int, torch.Tensor, torch.Tensor], None] | None = None,
) -> torch.Tensor:
    """Every node's final hidden state. `keep` is given each layer's number, keys and values.

    For a model that does not take our attention, no tree may have a branch.
    """
    if not knows_attention(model):
        assert not any(tree.has_branches for tree in trees)
        outputs = [run_body(model, [tree.tokens], use_cache=False) for tree in trees]
        return torch.cat([each["last_hidden_state"][0] for each in outputs])
    count_new_shapes(model.device)
    sizes = [len(tree.tokens) for tree in trees]
    own = [tree.attention(model.device) for tree in trees]
    flash = model.device.type == "cuda" and not any(t.has_branches for t in trees) and _flash()

    def attention(
        rule: Rule, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
    ) -> torch.Tensor:
        if keep:
            keep(rule.layer, key[0], value[0])
        if flash and value.dtype != torch.float32:
            return _flash_attention(rule, query, key, value, sizes)
        parts = zip(own, *(each.split(sizes, 2) for each in (query, key, value)), strict=True)
        outputs = [attend(rule, *inputs) for attend, *inputs in parts]
        return torch.cat(outputs, 2) if len(outputs) > 1 else outputs[0]

    tokens = send([token for tree in trees for token in tree.tokens], model.device)
    positions = send([position for tree in trees for position in tree.positions], model.device)
    return hidden_states(model, tokens, positions, attention)


@cache
def _flash() -> Any:
    """flash-attn's kernel, or None without it, or with a wheel that was built for another torch."""
    try:
        from flash_attn import flash_attn_varlen_func
    except (ImportError, OSError):
        return None
    return flash_attn_varlen_func


def _flash_attention(
    rule: Rule, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, sizes: list[int]
) -> torch.Tensor:
    ends = torch.tensor([0, *accumulate(sizes)], dtype=torch.int32, device=query.device)
    query, key, value = (each[0].transpose(0, 1).to(value.dtype) for each in (query, key, value))
    longest = max(sizes)
    output: torch.Tensor = _flash()(
        query,
        key,
        value,
        ends,
        ends,
        longest,
        longest,
        softmax_scale=rule.scale,
        causal=True,
        window_size=(rule.window - 1, 0) if rule.window else (-1, -1),
        softcap=rule.softcap or 0.0,
    )
    return output.transpose(0, 1)[None]
