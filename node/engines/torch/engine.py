"""Generation in plain torch. A request enters the batch as soon as there is room for it.

Room is counted in tokens of cache. A sample is expected to be as long as those before it were. If
the cache fills up all the same, the newest branches leave it, and are prefilled again later.
An episode that waits for an observation keeps its cache, and is the first to lose it.
"""

from collections import deque
from collections.abc import Sequence
from pathlib import Path

import psutil
import torch
from transformers import PreTrainedModel

from node.engines.batch_size import MAX_SAMPLES, most_samples
from node.engines.interface import Engine, Request, Turn
from node.engines.threads import leave_busy_cores_alone
from node.engines.torch.branches import Branch, Chunk, prove_chunks
from node.engines.torch.decoder import Decoder
from node.engines.torch.library import LibraryDecoder
from node.engines.torch.paged import PagedDecoder
from node.engines.torch.prepacking import PrepackedLinears
from node.engines.torch.suspended import SuspendedSequences
from node.model.loading import is_out_of_memory, knows_attention, logits_of
from node.model.memory.needs import cache_bytes_a_token, cache_type
from node.model.weights import load_weights
from node.proof.rollouts import Completion
from node.proof.sampling import Distributions
from node.protocol.run import Sampling

# The rest is for a prefill's activations, the logits, and pages that are not full.
_CACHE_SHARE = 0.6
_CHUNKS_AT_ONCE = 128


class TorchEngine(Engine):
    """An engine that batches continuously, on any device that torch has.

    `room` is the bytes that it may take beside the model. By default, that is what is free. Without
    `packs`, it keeps no copy of any weight.
    """

    def __init__(self, model: PreTrainedModel, room: int | None = None, packs: bool = True) -> None:
        self.model = model
        room = _free_memory(model.device) if room is None else room
        self._prepacked = PrepackedLinears(model, room // 2 if packs else 0)
        each = cache_bytes_a_token(model.config, cache_type(model.dtype, model.device))
        self._room_tokens = int((room - self._prepacked.size) * _CACHE_SHARE) // each
        #: The share of `max_tokens` that the samples of recent requests have taken.
        self._filled = 1.0
        self.clear()

    def load(self, folder: Path) -> None:
        load_weights(self.model, folder)

    def capacity(self, sampling: Sampling, longest_prompt: int) -> int:
        sharers = sampling.group_size if knows_attention(self.model) else 1
        each = self._expected(sampling) + longest_prompt // sharers
        return max(1, min(self._most_samples(sampling), self._room_tokens // each))

    def add(self, ticket: int, request: Request, sampling: Sampling) -> None:
        self._sampling = sampling
        self._waiting.append(Branch(ticket, request, list(range(len(request.seeds)))))
        self._ended[ticket] = {}

    def clear(self) -> None:
        self._waiting: deque[Branch] = deque()
        #: For each request in hand, the samples that have ended.
        self._ended: dict[int, dict[int, Branch]] = {}
        self._whole: list[int] = []
        self._unproved: list[Chunk] = []
        #: Each with the decoder's row that has all but its last token.
        self._running: list[tuple[Branch, int]] = []
        self._decoder: Decoder | None = None
        self._suspended = SuspendedSequences()

    def turns(self) -> list[Turn]:
        return self._suspended.turns()

    @torch.inference_mode()
    def resume(self, turn: Turn, observation: tuple[int, ...] | None) -> None:
        if observation is None:
            self._end(self._suspended.end(turn))
        else:
            self._suspended.resume(turn, observation)

    @torch.inference_mode()
    def advance(self) -> dict[int, list[Completion]]:
        leave_busy_cores_alone()
        self._make_room()
        resumed, uncached = self._suspended.take_resumed()
        self._waiting.extendleft(reversed(uncached))
        branches = [*(branch for branch, _ in self._running), *resumed.values()]
        entering = self._admit(branches)
        branches += entering
        if branches:
            self._step(branches, resumed, entering)
        if not self._running and not self._suspended.cached():
            self._drop_cache()
        if self._whole or len(self._unproved) >= _CHUNKS_AT_ONCE:
            prove_chunks(self._unproved)
            self._unproved = []
        whole = self._whole
        self._whole = []
        return {ticket: self._finish(ticket) for ticket in whole}

    def _step(
        self, branches: list[Branch], resumed: dict[int, Branch], entering: list[Branch]
    ) -> None:
        try:
            with self._prepacked.in_use():
                hidden = self._decode(resumed, entering)
                drawn = self._draw(branches, logits_of(self.model, hidden))
        except (RuntimeError, MemoryError) as error:
            samples = sum(len(each.samples) for each in (*branches, *self._suspended.cached()))
            if not is_out_of_memory(error) or samples == 1:
                raise
            self._halve_cache(branches)
            return
        pausing = self._record(branches, drawn, hidden)
        try:
            self._suspended.pause(pausing, self._decoder, self._sampling.max_tokens)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            running = [branch for branch, _ in self._running]
            self._halve_cache(running, [branch for branch, _ in pausing])

    def _halve_cache(self, running: list[Branch], pausing: Sequence[Branch] = ()) -> None:
        cached = (*running, *pausing, *self._suspended.cached())
        self._room_tokens = min(self._room_tokens, sum(map(self._need, cached))) // 2
        self._waiting.extendleft(reversed(running))
        self._running = []
        self._drop_cache()

    def _drop_cache(self) -> None:
        self._decoder = None
        self._suspended.lose_caches()

    def _make_room(self) -> None:
        """Sets the newest branches aside while the cache is over its limit."""
        cached = [*(branch for branch, _ in self._running), *self._suspended.cached()]
        used = sum(self._need(branch, 0) for branch in cached)
        while used > self._room_tokens and (paused := self._suspended.evict()):
            used -= self._need(paused, 0)
        while used > self._room_tokens and len(self._running) > 1:
            self._waiting.appendleft(self._running.pop()[0])
            used -= self._need(self._waiting[0], 0)

    def _admit(self, running: list[Branch]) -> list[Branch]:
        """The waiting branches that now have room, in order of arrival.

        A request is split only if it would not fit even by itself.
        """
        entering: list[Branch] = []
        if not self._waiting:
            return entering
        tokens = self._room_tokens - sum(map(self._need, (*running, *self._suspended.cached())))
        samples = MAX_SAMPLES - sum(len(branch.samples) for branch in running)
        while self._waiting:
            branch = self._waiting[0]
            is_alone = not (running or entering)
            if self._need(branch) <= tokens and len(branch.samples) <= samples:
                entering.append(self._waiting.popleft())
                tokens -= self._need(branch)
                samples -= len(branch.samples)
            elif is_alone and len(branch.samples) > 1:
                half = len(branch.samples) // 2
                self._waiting[0] = branch.part(branch.samples[half:])
                self._waiting.appendleft(branch.part(branch.samples[:half]))
            else:
                return [self._waiting.popleft()] if is_alone else entering
        return entering

    def _need(self, branch: Branch, length: int | None = None) -> int:
        """The tokens of cache that a branch takes at this length, or at the usual one."""
        length = self._expected(self._sampling) if length is None else length
        sharers = len(branch.request.seeds) if knows_attention(self.model) else 1
        each = max(length, branch.length) + len(branch.request.prompt) / sharers
        return int(each * len(branch.samples))

    def _expected(self, sampling: Sampling) -> int:
        return max(1, int(self._filled * sampling.max_tokens))

    def _most_samples(self, sampling: Sampling) -> int:
        return most_samples(self.model.device.type == "cpu", sampling.max_tokens)

    def _decode(self, resumed: dict[int, Branch], entering: list[Branch]) -> torch.Tensor:
        """The hidden state from which each branch draws: the running, resumed and entering ones."""
        parts = []
        if self._decoder and self._running:
            tokens = [branch.tokens[-1] for branch, _ in self._running]
            parts.append(self._decoder.step([row for _, row in self._running], tokens))
        elif isinstance(self._decoder, PagedDecoder):
            self._decoder.drop_rows()
        elif knows_attention(self.model):
            page = min(
                self._sampling.max_tokens, max(32, min(256, self._sampling.max_tokens // 32))
            )
            self._decoder = PagedDecoder(self.model, page)
        else:
            self._decoder = LibraryDecoder(self.model)
        if resumed:
            assert isinstance(self._decoder, PagedDecoder)
            news = [(each.tokens[-1], *each.observations[-1].tokens) for each in resumed.values()]
            parts.append(self._decoder.extend(list(resumed), news))
        if entering:
            parts.append(self._decoder.enter([each.sequence() for each in entering]))
        return torch.cat(parts)

    def _draw(self, branches: list[Branch], logits: torch.Tensor) -> list[int]:
        """A token for each sample of each branch."""
        draws = [
            (row, branch.request.seeds[sample], len(branch.tokens))
            for row, branch in enumerate(branches)
            for sample in branch.samples
        ]
        rows, seeds, positions = torch.tensor(draws, device=logits.device).T
        temperature = self._sampling.temperature
        if not temperature:
            return logits.argmax(1)[rows].tolist()
        return Distributions(logits, temperature).draw(rows, seeds, positions).tolist()

    def _record(
        self, branches: list[Branch], drawn: list[int], hidden: torch.Tensor
    ) -> list[tuple[Branch, int]]:
        """Adds the drawn tokens. Returns the branches whose turn has ended, each with its row."""
        states = hidden.bfloat16().cpu()
        if not states.sum(dtype=torch.float32).isfinite():
            raise FloatingPointError(f"the model's hidden states are not finite in {hidden.dtype}")
        sampling = self._sampling
        tokens = iter(drawn)
        pausing = []
        self._running = []
        for row, (branch, state) in enumerate(zip(branches, states, strict=True)):
            for fork in branch.extended(tokens, state):
                self._unproved += fork.close_chunk(has_ended=False)
                stops = fork.length == sampling.max_tokens or sampling.stops_at(fork.tokens[-1])
                most = fork.request.turn_tokens
                if most and (stops or len(fork.tokens) - fork.turn_start == most):
                    pausing.append((fork, row))
                elif stops:
                    self._end(fork)
                else:
                    self._running.append((fork, row))
        return pausing

    def _end(self, branch: Branch) -> None:
        self._unproved += branch.close_chunk(has_ended=True)
        ended = self._ended[branch.ticket]
        ended.update(dict.fromkeys(branch.samples, branch))
        if len(ended) == len(branch.request.seeds):
            self._whole.append(branch.ticket)

    def _finish(self, ticket: int) -> list[Completion]:
        branches = [each for _, each in sorted(self._ended.pop(ticket).items())]
        mean = sum(each.length for each in branches) / len(branches)
        self._filled += (mean / self._sampling.max_tokens - self._filled) / 8
        return [each.completion() for each in branches]


def _free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle
    return psutil.virtual_memory().available
