"""Batched generation in plain torch. Samples that agree so far are computed once."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import torch
from transformers import PreTrainedModel

from node.engines.cache import Cache
from node.engines.interface import Engine, Request
from node.engines.model import hidden_states, logits_of
from node.engines.weights import load_weights
from node.proof.rollouts import Completion
from node.proof.sampling import Distributions
from node.proof.toploc import prove
from node.protocol.run import Sampling
from node.protocol.tasks import CHUNK_TOKENS

# Bounds the logits of one decoding step.
_MAX_BATCH_SAMPLES = 512


@dataclass
class _Branch:
    """Samples that have drawn the same tokens. `chunk` holds the hidden states not yet proved."""

    samples: list[int]
    tokens: list[int] = field(default_factory=list)
    chunk: list[torch.Tensor] = field(default_factory=list)
    proofs: list[bytes] = field(default_factory=list)

    def fork(self, drawn: dict[int, int], hidden: torch.Tensor) -> list["_Branch"]:
        """Add each sample's token, giving a branch for each different one."""
        self.chunk.append(hidden)
        by_token: dict[int, list[int]] = {}
        for sample in self.samples:
            by_token.setdefault(drawn[sample], []).append(sample)
        if len(by_token) == 1:
            self.tokens.extend(by_token)
            return [self]
        return [
            _Branch(samples, [*self.tokens, token], [*self.chunk], [*self.proofs])
            for token, samples in by_token.items()
        ]


class TorchEngine(Engine):
    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self._waiting: dict[int, Request] = {}
        self._most = _MAX_BATCH_SAMPLES

    def load(self, folder: Path) -> None:
        load_weights(self.model, folder)

    def capacity(self, sampling: Sampling, longest_prompt: int) -> int:
        return 64

    def add(self, ticket: int, request: Request, sampling: Sampling) -> None:
        self._waiting[ticket], self._sampling = request, sampling

    def advance(self) -> dict[int, list[Completion]]:
        waiting, self._waiting = self._waiting, {}
        made = self.generate(list(waiting.values()), self._sampling) if waiting else []
        return dict(zip(waiting, made, strict=True))

    def clear(self) -> None:
        self._waiting = {}

    @torch.inference_mode()
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        finished: list[Completion] = []
        limit = min(self._most, self._samples_that_fit(requests, sampling))
        waiting = deque(_batches(requests, limit))
        while waiting:
            size = sum(len(request.seeds) for request in waiting[0])
            try:
                finished += self._decode(waiting[0], sampling)
                waiting.popleft()
            except torch.OutOfMemoryError:
                if size == 1:
                    raise
                self._most = size // 2
                waiting = deque(_batches([each for batch in waiting for each in batch], self._most))
        completions = iter(finished)
        return [[next(completions) for _ in request.seeds] for request in requests]

    def _decode(self, requests: list[Request], sampling: Sampling) -> list[Completion]:
        width = max(len(request.seeds) for request in requests)
        cache = Cache(self.model, [request.prompt for request in requests], width)
        seeds: dict[int, int] = {}
        branches = []
        for number, request in enumerate(requests):
            own = dict(enumerate(request.seeds, number * width))
            seeds |= own
            branches.append(_Branch(list(own)))

        hidden = cache.first
        ended: list[_Branch] = []
        for position in range(sampling.max_tokens):
            drawn = self._draw(hidden, _rows(branches), seeds, position, sampling.temperature)
            forks = [
                fork
                for branch, state in zip(branches, hidden.bfloat16().cpu(), strict=True)
                for fork in branch.fork(drawn, state)
            ]
            last = position + 1 == sampling.max_tokens
            branches = []
            for fork in forks:
                (ended if last or sampling.stops_at(fork.tokens[-1]) else branches).append(fork)
            if not branches or (position + 1) % CHUNK_TOKENS == 0:
                _prove_chunks(branches + ended)
            if not branches:
                break
            hidden = hidden_states(
                self.model,
                [branch.tokens[-1] for branch in branches],
                [len(requests[each.samples[0] // width].prompt) + position for each in branches],
                cache.step(_rows(branches)),
            )
        completions = [Completion(tuple(each.tokens), tuple(each.proofs)) for each in ended]
        return [completions[row] for _, row in sorted(_rows(ended).items())]

    def _draw(
        self,
        hidden: torch.Tensor,
        rows: dict[int, int],
        seeds: dict[int, int],
        position: int,
        temperature: float,
    ) -> dict[int, int]:
        logits = logits_of(self.model, hidden)
        row = torch.tensor(list(rows.values()), device=logits.device)
        if temperature == 0:
            tokens = logits.argmax(1)[row]
        else:
            seed = torch.tensor([seeds[sample] for sample in rows], device=logits.device)
            positions = torch.full_like(seed, position)
            tokens = Distributions(logits, temperature).draw(row, seed, positions)
        return dict(zip(rows, tokens.tolist(), strict=True))

    def _samples_that_fit(self, requests: Sequence[Request], sampling: Sampling) -> int:
        """As many as half of the free memory can cache at full length."""
        config, device = self.model.config, self.model.device
        heads = config.num_attention_heads
        head_width = getattr(config, "head_dim", None) or config.hidden_size // heads
        values = 2 * config.num_hidden_layers * getattr(config, "num_key_value_heads", heads)
        length = sampling.max_tokens + max((len(each.prompt) for each in requests), default=0)
        if device.type == "cuda":
            idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            free = torch.cuda.mem_get_info(device)[0] + idle
        else:
            free = psutil.virtual_memory().available
        fit: int = free // (2 * values * head_width * self.model.dtype.itemsize * length)
        return max(1, min(_MAX_BATCH_SAMPLES, fit))


def _batches(requests: Sequence[Request], limit: int) -> Iterator[list[Request]]:
    """Batches of at most `limit` samples, in order. A request is split only if it must be."""
    batch: list[Request] = []
    size = 0
    for request in requests:
        for start in range(0, len(request.seeds), limit):
            seeds = request.seeds[start : start + limit]
            if size + len(seeds) > limit:
                yield batch
                batch, size = [], 0
            batch.append(Request(request.prompt, seeds))
            size += len(seeds)
    if batch:
        yield batch


def _rows(branches: list[_Branch]) -> dict[int, int]:
    return {sample: row for row, branch in enumerate(branches) for sample in branch.samples}


def _prove_chunks(branches: list[_Branch]) -> None:
    unproved = [branch for branch in branches if branch.chunk]
    proofs = prove([torch.stack(branch.chunk) for branch in unproved])
    for branch, proof in zip(unproved, proofs, strict=True):
        branch.proofs.append(proof)
        branch.chunk = []
