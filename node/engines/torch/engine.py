"""Generation in plain torch. A request enters the batch as soon as there is room for it.

If the cache fills up all the same, the newest branches leave it, and are prefilled again later.
An episode that waits for an observation keeps its cache, and is the first to lose it.
"""

import copy
from collections import deque
from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import PreTrainedModel

from node.engines.batch_size import bucket_of, most_samples
from node.engines.interface import Engine, Request, Turn
from node.engines.threads import leave_busy_cores_alone
from node.engines.torch.branches import Branch, Drawn, beside_logprobs
from node.engines.torch.cuda import CudaDecoder, decodes_on_cuda
from node.engines.torch.cuda_graphs import StepGraphs
from node.engines.torch.decoder import Decoder
from node.engines.torch.library import LibraryDecoder
from node.engines.torch.paged import PagedDecoder
from node.engines.torch.prepacking import PrepackedLinears
from node.engines.torch.proving import Prover
from node.engines.torch.room import CacheRoom
from node.engines.torch.rows import RowDecoder
from node.engines.torch.suspended import SuspendedSequences
from node.model.devices import send
from node.model.loading import is_out_of_memory, knows_attention, logits_of
from node.model.memory.budget import free_on
from node.model.weights import load_policy
from node.proof.rollouts import Completion
from node.proof.sampling import draw_tokens
from node.protocol.run import Sampling


class TorchEngine(Engine):
    """An engine that batches continuously, on any device that torch has.

    `room` is the bytes that it may take beside the model. By default, that is what is free. Without
    `packs`, it keeps no copy of any weight. `longest` is the most tokens that a sample may have.
    """

    def __init__(
        self, model: PreTrainedModel, room: int | None = None, packs: bool = True, longest: int = 0
    ) -> None:
        self.model = model
        self.graphs = StepGraphs()
        self._runs_ahead = decodes_on_cuda(model)
        room = free_on(model.device) if room is None else room
        self._prepacked = PrepackedLinears(model, room // 2 if packs else 0)
        self._room = CacheRoom(model, room - self._prepacked.size, longest, self._runs_ahead)
        self.clear()

    def sibling(self) -> "TorchEngine":
        """Another engine on the same weights and in the same room, for requests of its own."""
        other = copy.copy(self)
        other.graphs = StepGraphs()
        other._room = copy.copy(self._room)
        other.clear()
        return other

    def load(self, folder: Path) -> None:
        load_policy(self.model, folder)

    def capacity(self, sampling: Sampling, longest_prompt: int) -> int:
        most = most_samples(self.model.device.type == "cpu", sampling.max_tokens)
        return min(most, self._room.capacity(sampling, longest_prompt))

    def add(self, ticket: int, request: Request, sampling: Sampling) -> None:
        self._sampling = sampling
        self._waiting.append(Branch(ticket, request, list(range(len(request.seeds)))))
        self._ended[ticket] = {}

    def clear(self) -> None:
        self._waiting: deque[Branch] = deque()
        #: For each request in hand, the samples that have ended.
        self._ended: dict[int, dict[int, Branch]] = {}
        #: Each with the decoder's row that has all but its last token.
        self._running: list[tuple[Branch, int]] = []
        self._suspended = SuspendedSequences()
        self._prover = Prover(in_thread=self.model.device.type != "cpu")
        self._drop_cache()

    @property
    def has_cache(self) -> bool:
        return self._decoder is not None

    @property
    def wanted_memory(self) -> int:
        return 0 if self.has_cache else self._room.bytes_for(self._usual_need([*self._waiting]))

    def set_aside(self) -> None:
        self._requeue(self._running_branches())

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
        if isinstance(self._decoder, CudaDecoder) and self._running:
            self._run_ahead(self._decoder)
        self._make_room()
        resumed, uncached = self._suspended.take_resumed()
        self._waiting.extendleft(reversed(uncached))
        self._step(resumed, self._admit([*self._running_branches(), *resumed.values()]))
        if not self._running and not self._suspended.cached():
            self._drop_cache()
        proved = self._prover.take_proved(waits=not (self._running or self._waiting))
        return {ticket: self._finish(ticket) for ticket in proved}

    def _run_ahead(self, decoder: CudaDecoder) -> None:
        """Several tokens of each running branch, which this decoder draws by itself."""
        branches = self._running_branches()
        try:
            decoder.follow([row for _, row in self._running])
            drawn, hidden = decoder.run(branches)
            states = _on_host(hidden)
        except (RuntimeError, MemoryError) as error:
            return self._survive(error, branches)
        for branch, tokens, own in zip(branches, drawn, states, strict=True):
            self._prover.add(branch.add(tokens, own[: len(tokens)]))
        self._running = []
        return self._sort_out([(branch, row) for row, branch in enumerate(branches)])

    def _step(self, resumed: dict[int, Branch], entering: list[Branch]) -> None:
        """One token of each branch, but for the running ones of a decoder that runs ahead."""
        running = self._running_branches()
        ahead = len(running) if self._runs_ahead else 0
        branches = [*running[ahead:], *resumed.values(), *entering]
        if not branches:
            return None
        try:
            with self._prepacked.in_use():
                hidden = self._decode(resumed, entering)
                drawn = iter(self._draw(branches, hidden))
            states = _on_host(hidden).split(1)
        except (RuntimeError, MemoryError) as error:
            return self._survive(error, [*running[:ahead], *branches])
        forks = []
        for row, (branch, state) in enumerate(zip(branches, states, strict=True), ahead):
            for fork, token in branch.forks(drawn, shares=not self._runs_ahead):
                self._prover.add(fork.add([token], state))
                forks.append((fork, row))
        self._running = [(branch, row) for row, branch in enumerate(running[:ahead])]
        return self._sort_out(forks)

    def _sort_out(self, rows: list[tuple[Branch, int]]) -> None:
        """Each of these has new tokens. It goes on, ends, or pauses for an observation."""
        sampling = self._sampling
        pausing = []
        for branch, row in rows:
            if branch.goes_on(sampling):
                self._running.append((branch, row))
            elif branch.request.turn_tokens:
                pausing.append((branch, row))
            else:
                self._end(branch)
        try:
            self._suspended.pause(pausing, self._decoder, sampling.max_tokens)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            self._halve_cache(self._running_branches(), [branch for branch, _ in pausing])

    def _survive(self, error: Exception, branches: list[Branch]) -> None:
        """Raises it, unless these have run out of memory and fewer of them might not."""
        samples = sum(len(each.samples) for each in (*branches, *self._suspended.cached()))
        if not is_out_of_memory(error) or samples == 1:
            raise error
        self._halve_cache(branches)

    def _halve_cache(self, running: list[Branch], pausing: Sequence[Branch] = ()) -> None:
        self._room.halve(self._usual_need([*running, *pausing, *self._suspended.cached()]))
        self._requeue(running)

    def _requeue(self, running: list[Branch]) -> None:
        """They are the first to enter again, by a prefill of all that they have."""
        self._waiting.extendleft(reversed(running))
        self._running = []
        self._drop_cache()

    def _drop_cache(self) -> None:
        self._decoder: Decoder | CudaDecoder | None = None
        self.graphs.forget()
        self._suspended.lose_caches()

    def _make_room(self) -> None:
        """Sets the newest branches aside while the cache is over its limit."""
        room = self._room
        used = room.need([*self._running_branches(), *self._suspended.cached()])
        while used > room.tokens and (paused := self._suspended.evict()):
            used -= room.need([paused])
        while used > room.tokens and len(self._running) > 1:
            self._waiting.appendleft(self._running.pop()[0])
            used -= room.need([self._waiting[0]])

    def _admit(self, running: list[Branch]) -> list[Branch]:
        """The waiting branches that now have room, in order of arrival.

        A request is split only if it would not fit even by itself.
        """
        entering: list[Branch] = []
        if not self._waiting:
            return entering
        tokens = self._room.tokens - self._usual_need([*running, *self._suspended.cached()])
        samples = self._room.samples - sum(len(branch.samples) for branch in running)
        while self._waiting:
            branch = self._waiting[0]
            need = self._usual_need([branch])
            is_alone = not (running or entering)
            if need <= tokens and len(branch.samples) <= samples:
                entering.append(self._waiting.popleft())
                tokens -= need
                samples -= len(branch.samples)
            elif is_alone and len(branch.samples) > 1:
                half = len(branch.samples) // 2
                self._waiting[0] = branch.part(branch.samples[half:])
                self._waiting.appendleft(branch.part(branch.samples[:half]))
            else:
                return [self._waiting.popleft()] if is_alone else entering
        return entering

    def _usual_need(self, branches: list[Branch]) -> int:
        return self._room.need(branches, self._room.usual_length(self._sampling)) if branches else 0

    def _running_branches(self) -> list[Branch]:
        return [branch for branch, _ in self._running]

    def _decode(self, resumed: dict[int, Branch], entering: list[Branch]) -> torch.Tensor:
        """The hidden state from which each branch draws: the running, resumed and entering ones."""
        parts = []
        decoder = self._decoder
        rows = [row for _, row in self._running]
        if decoder and rows and not isinstance(decoder, CudaDecoder):
            parts.append(decoder.step(rows, [branch.tokens[-1] for branch, _ in self._running]))
        elif isinstance(decoder, RowDecoder):
            decoder.follow(rows)
        else:
            self._decoder = decoder = self._new_decoder(entering)
        if resumed:
            assert isinstance(decoder, RowDecoder)
            news = [(each.tokens[-1], *each.observations[-1].tokens) for each in resumed.values()]
            parts.append(decoder.extend(list(resumed), news))
        if entering:
            parts.append(decoder.enter([each.sequence() for each in entering]))
        return torch.cat(parts)

    def _new_decoder(self, entering: list[Branch]) -> Decoder | CudaDecoder:
        sampling = self._sampling
        if self._runs_ahead:
            expected = self._usual_need(entering)
            return CudaDecoder(self.model, sampling, self.graphs, expected, self._room.tokens)
        if knows_attention(self.model):
            page = min(sampling.max_tokens, max(32, min(256, sampling.max_tokens // 32)))
            return PagedDecoder(self.model, page)
        return LibraryDecoder(self.model)

    def _draw(self, branches: list[Branch], hidden: torch.Tensor) -> list[Drawn]:
        """A token for each sample of each branch."""
        draws = [
            (row, branch.request.seeds[sample], len(branch.tokens))
            for row, branch in enumerate(branches)
            for sample in branch.samples
        ]
        count = len(draws)
        if not hidden.is_cpu:  # MPS compiles for each shape.
            hidden = torch.nn.functional.pad(hidden, (0, 0, 0, bucket_of(count) - len(hidden)))
            draws += draws[:1] * (len(hidden) - count)
        rows, seeds, positions = send(draws, hidden.device).T
        logits = logits_of(self.model, hidden)
        drawn = draw_tokens(logits, self._sampling, seeds, positions, rows)
        return [
            (int(token), logprob) for token, logprob in beside_logprobs(*drawn).tolist()[:count]
        ]

    def _end(self, branch: Branch) -> None:
        self._prover.add(branch.close_chunk())
        ended = self._ended[branch.ticket]
        ended.update(dict.fromkeys(branch.samples, branch))
        if len(ended) == len(branch.request.seeds):
            self._prover.end(branch.ticket)

    def _finish(self, ticket: int) -> list[Completion]:
        branches = [each for _, each in sorted(self._ended.pop(ticket).items())]
        self._room.observe(branches, self._sampling)
        self._room.grow_back(self._running_branches())
        return [each.completion() for each in branches]


def _on_host(hidden: torch.Tensor) -> torch.Tensor:
    """Hidden states as proofs take them."""
    states = hidden.bfloat16().cpu()
    if not states.sum(dtype=torch.float32).isfinite():
        raise FloatingPointError(f"the model's hidden states are not finite in {hidden.dtype}")
    return states
