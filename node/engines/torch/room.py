"""How much of the torch engine's cache there is, and how much of it a sample will take."""

from collections.abc import Iterable

from transformers import PreTrainedModel

from node.engines.batch_size import MAX_SAMPLES
from node.engines.torch.branches import Branch
from node.model.loading import knows_attention
from node.model.memory.budget import free_on
from node.model.memory.footprint import Footprint
from node.model.memory.needs import SEGMENTS_SLACK, cache_bytes_a_token, cache_type
from node.protocol.run import Sampling

# Of a paged cache, the rest is for a prefill's activations, the logits, and its own slack.
_CACHE_SHARE = 0.6
# Of what a cache of segments could have, the rest is lost between the allocator's blocks.
_SEGMENTS_SHARE = 0.9
_LOGITS_SHARE = 0.2
_FEWEST_SAMPLES = 32


class CacheRoom:
    """Room in tokens of cache, out of `size` bytes.

    A sample is expected to be as long as those before it were, and has at most `longest` tokens.
    """

    def __init__(self, model: PreTrainedModel, size: int, longest: int, has_segments: bool) -> None:
        self._device = model.device
        self._shares_prompts = knows_attention(model)
        dtype = cache_type(model.dtype, model.device)
        self._bytes_a_token = cache_bytes_a_token(model.config, dtype)
        #: The most samples that are decoded at once. On a GPU their logits take much of the memory.
        self.samples = MAX_SAMPLES
        self.tokens = self._tokens_in(size)
        if model.device.type != "cpu":
            footprint = Footprint.of(model, model.device)
            fitting = int(size * _LOGITS_SHARE) // footprint.draw
            self.samples = min(MAX_SAMPLES, max(_FEWEST_SAMPLES, fitting))
            if has_segments:  # Their size is known well, so a small card need leave little unused.
                left = (size - footprint.decoding(longest, self.samples)) * _SEGMENTS_SHARE
                self.tokens = max(self.tokens, int(left / SEGMENTS_SLACK) // self._bytes_a_token)
        self._most = self.tokens
        #: The share of `max_tokens` that the samples of recent requests have taken.
        self._filled = 1.0

    def capacity(self, sampling: Sampling, longest_prompt: int) -> int:
        """How many samples fit."""
        sharers = sampling.group_size if self._shares_prompts else 1
        each = self.usual_length(sampling) + longest_prompt // sharers
        return max(1, min(self.samples, self.tokens // each))

    def usual_length(self, sampling: Sampling) -> int:
        return max(1, int(self._filled * sampling.max_tokens))

    def need(self, branches: Iterable[Branch], length: int = 0) -> int:
        """The tokens that these take once each has at least this length."""
        total = 0
        for branch in branches:
            sharers = len(branch.request.seeds) if self._shares_prompts else 1
            each = max(length, branch.length) + len(branch.request.prompt) / sharers
            total += int(each * len(branch.samples))
        return total

    def observe(self, ended: list[Branch], sampling: Sampling) -> None:
        """Learns from the samples of a request that has ended."""
        mean = sum(each.length for each in ended) / len(ended)
        self._filled += (mean / sampling.max_tokens - self._filled) / 8

    def halve(self, needed: int) -> None:
        """After the device ran out of memory for that many tokens."""
        self.tokens = min(self.tokens, needed) // 2

    def grow_back(self, cached: Iterable[Branch]) -> None:
        """By an eighth, as far as the device has memory again. Another program may have left."""
        if self.tokens < self._most:
            possible = self.need(cached) + self._tokens_in(free_on(self._device))
            self.tokens = max(self.tokens, min(self._most, possible, self.tokens * 9 // 8 + 1))

    def bytes_for(self, tokens: int) -> int:
        """For a cache of as many of these as there is room for, and for the work beside it."""
        return int(min(tokens, self.tokens) * self._bytes_a_token / _CACHE_SHARE)

    def _tokens_in(self, size: int) -> int:
        return int(size * _CACHE_SHARE) // self._bytes_a_token
