"""The decoder's KV cache: each prompt is stored once, however many samples continue it."""

from collections.abc import Sequence

import torch
from transformers import PreTrainedModel

from node.engines.model import Attention
from node.engines.tree import TREE_TOKENS, grow_trees, pack_trees, paths_in, run_trees

# The samples' part of the cache grows by this many tokens, and then sheds the finished samples.
_GROWTH = 32


class Cache:
    """Keys and values for `width` samples of each prompt. Sample i continues prompt i // width.

    Prompts lie in `[2, prompts, heads, longest, head width]` for each layer, and what the samples
    have added in `[2, kept samples, heads, capacity, head width]`.
    """

    def __init__(
        self, model: PreTrainedModel, prompts: Sequence[tuple[int, ...]], width: int
    ) -> None:
        device = model.device
        lengths = torch.tensor([len(prompt) for prompt in prompts], device=device)
        longest = max(map(len, prompts))
        self._padding = torch.arange(longest, device=device) >= lengths[:, None]
        self._width = width
        self._prompts: list[torch.Tensor] = []
        #: The hidden state from which each prompt's first token is drawn.
        self.first = torch.empty(
            len(prompts), model.config.hidden_size, dtype=model.dtype, device=device
        )
        for trees in pack_trees(grow_trees(prompts), TREE_TOKENS):
            layers: list[tuple[torch.Tensor, torch.Tensor]] = []
            hidden = run_trees(model, trees, layers)
            numbers = list(paths := paths_in(trees))
            padded = [path + path[-1:] * (longest - len(path)) for path in paths.values()]
            nodes = torch.tensor(padded, device=device)
            self.first[numbers] = hidden[nodes[:, -1]]
            for layer, pair in enumerate(layers):
                stored = torch.stack(pair)[:, :, nodes].transpose(1, 2)
                if layer == len(self._prompts):
                    self._prompts.append(stored.new_empty(2, len(prompts), *stored.shape[2:]))
                self._prompts[layer][:, numbers] = stored
        self._added = [each[:, :0, :, :0] for each in self._prompts]
        self._kept: list[int] = []
        self._length = 0

    def step(self, rows: dict[int, int]) -> Attention:
        """Attention for one more token. `rows` maps each unfinished sample to its input's row."""
        if self._length == self._added[0].shape[3] or 2 * len(rows) <= len(self._kept):
            self._resize(list(rows))
        position = self._length
        self._length += 1
        device = self._padding.device
        kept = torch.tensor(self._kept, device=device)
        spread = torch.tensor([rows.get(sample, 0) for sample in self._kept], device=device)
        speakers = {rows[sample]: i for i, sample in enumerate(self._kept) if sample in rows}
        collect = torch.tensor([speakers[row] for row in range(len(speakers))], device=device)

        def attention(
            layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
        ) -> torch.Tensor:
            added = self._added[layer][:, :, :, : position + 1]
            added[:, :, :, position] = torch.cat((key, value)).transpose(1, 2)[:, spread]
            queries = (query[0].transpose(0, 1)[spread] * scale).unflatten(1, (key.shape[1], -1))
            output = self._attend(queries, kept, self._prompts[layer], added)
            return output[collect].flatten(1, 2).transpose(0, 1)[None]

        return attention

    def _attend(
        self, queries: torch.Tensor, kept: torch.Tensor, prompts: torch.Tensor, added: torch.Tensor
    ) -> torch.Tensor:
        """One softmax over both parts. `queries` is `[kept, KV heads, queries a head, width]`."""
        count, longest = self._padding.shape

        def with_prompts(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
            """Multiply by each sample's prompt, all the samples of a prompt in one matrix."""
            heads, repeats, inner = left.shape[1:]
            table = left.new_zeros(count, heads, self._width, repeats, inner)
            table[kept // self._width, :, kept % self._width] = left
            product = (table.flatten(2, 3) @ right).view(count, heads, self._width, repeats, -1)
            return product[kept // self._width, :, kept % self._width]

        padding = self._padding[kept // self._width, None, None]
        early = with_prompts(queries, prompts[0].mT).masked_fill_(padding, -torch.inf)
        scores = torch.cat((early, queries @ added[0].mT), 3)
        weights = scores.softmax(3, dtype=torch.float32).to(queries.dtype)
        return with_prompts(weights[..., :longest], prompts[1]) + weights[..., longest:] @ added[1]

    def _resize(self, samples: list[int]) -> None:
        places = {sample: place for place, sample in enumerate(self._kept)}
        for layer, old in enumerate(self._added):
            new = old.new_empty(2, len(samples), old.shape[2], self._length + _GROWTH, old.shape[4])
            if self._length:
                staying = [places[sample] for sample in samples]
                new[:, :, :, : self._length] = old[:, staying, :, : self._length]
            self._added[layer] = new
        self._kept = samples
