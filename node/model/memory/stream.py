"""A model whose weights pass through the device, a stage at a time, from a policy's folder.

A stage is the embedding, a layer or the head. A hook on each one reads its weights just before it
runs, so the forward pass is the library's own, whatever the architecture.

Passes that ran one after another would each read the whole checkpoint. So the passes of a prefill
go in waves: each is a greenlet, which gives way at every hook, and all of them go through one
stage before any asks for the next. Threads would do the same, but each with its own pool of
OpenMP threads and its own heap.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from transformers import PreTrainedModel

from node.model.conversions import tensors_of
from node.model.devices import allows_threads
from node.model.memory.budget import MemoryBudget
from node.model.memory.footprint import Footprint, stages_of, streamable
from node.model.weights import load_adapter, load_weights

T = TypeVar("T")
#: A forward pass, after the number of its tokens.
Pass = tuple[int, Callable[[], T]]


def stream_of(model: PreTrainedModel) -> "Stream | None":
    return cast(Stream | None, getattr(model, "weight_stream", None))


class Stream:
    """Takes over an empty model on the CPU, and moves it to the budget's device.

    Between prefills, weights are kept for as long as they fit in `room` bytes.
    """

    def __init__(self, model: PreTrainedModel, budget: MemoryBudget) -> None:
        self.room = 0
        self.model = model
        self._budget = budget
        self._footprint = Footprint.of(model, budget.device)
        self._stages = streamable(model)
        self._weights = {name: each for stage in self._stages for name, each in stage.items()}
        #: The weights that are on the device, each with the reading that fills it.
        self._held: dict[str, Future[None]] = {}
        self._reader = ThreadPoolExecutor(1, "weights")
        self._give_way: Callable[[], object] | None = None
        self._move_to_device()
        for place, module in enumerate(stages_of(model)):
            module.register_forward_pre_hook(partial(self._before, place))
        cast(Any, model).weight_stream = self

    def load(self, folder: Path) -> None:
        """The folder must stay for as long as the model is used."""
        self._drop(list(self._held))
        self._folder = folder
        stored, streamed = tensors_of(self.model), set(self._weights.values())
        load_weights(self.model, folder, {n for n, each in stored.items() if each not in streamed})
        load_adapter(self.model, folder)

    def run(self, passes: Iterable[Pass[T]]) -> Iterator[T]:
        """Each pass's result, in order. A wave is as many passes as there is memory for."""
        usual, total = self.room, self._budget.free() + self._size_of(self._held)
        try:
            for wave in self._waves(passes, total):
                sizes, footprint = [tokens for tokens, _ in wave], self._footprint
                beside = max(footprint.working(max(sizes)), footprint.scoring(max(sizes)))
                self.room = total - sum(map(footprint.waiting, sizes)) - beside
                results = self._in_turns([each for _, each in wave])
                wave.clear()
                while results:
                    yield results.popleft()
        finally:
            self.room = usual
            self._drop(self._surplus(0, {}))

    def _waves(self, passes: Iterable[Pass[T]], total: int) -> Iterator[list[Pass[T]]]:
        """Each leaves room for a second layer, which is read while the first one computes."""
        wave: list[Pass[T]] = []
        waiting = longest = 0
        for tokens, each in passes:
            waiting, longest = waiting + self._footprint.waiting(tokens), max(longest, tokens)
            if wave and waiting + self._footprint.stage(longest, layers=2) > total:
                yield wave
                wave, waiting, longest = [], self._footprint.waiting(tokens), tokens
            wave.append((tokens, each))
        if wave:
            yield wave

    @torch.no_grad()
    def _in_turns(self, passes: list[Callable[[], T]]) -> deque[T]:
        from greenlet import getcurrent, greenlet

        runners = [greenlet(each) for each in passes]
        self._give_way = getcurrent().switch
        try:
            results: dict[greenlet, T] = {}
            while len(results) < len(runners):
                for runner in (each for each in runners if not each.dead):
                    result = runner.switch()
                    if runner.dead:
                        results[runner] = result
            return deque(results[runner] for runner in runners)
        finally:
            self._give_way = None
            for runner in runners:
                runner.throw()  # If one has failed, the others let go of their tensors.

    def _before(self, place: int, *_: object) -> None:
        if self._give_way:
            self._give_way()
        stage = self._stages[place]
        self._fetch(place, stage)
        # Nothing is read ahead of the head, so no reading outlasts the caller's hold on the folder.
        for following in self._stages[place + 1 : place + 2]:
            if self._size_of(stage | following) <= self.room:
                self._fetch(place, stage | following)
        try:
            for reading in {self._held[name] for name in stage}:
                reading.result()
        except Exception:
            self._drop(list(self._held))
            raise

    def _fetch(self, place: int, wanted: dict[str, torch.nn.Parameter]) -> None:
        """Make room for these weights, and begin to read those that are not on the device."""
        missing = {name: each for name, each in wanted.items() if name not in self._held}
        surplus = self._surplus(place, wanted)
        if not missing:
            return self._drop(surplus)
        # Layers are alike, and memory that has been used costs no page faults.
        spare = defaultdict(list)
        for name in surplus:
            spare[_kind(self._weights[name])].append(self._weights[name].data)
        self._drop(surplus)
        reused = {n: spare[_kind(w)].pop() for n, w in missing.items() if spare[_kind(w)]}
        spare.clear()
        self._budget.release()
        with torch.inference_mode(False):  # Or else the reader could not write to them.
            for name, weight in missing.items():
                weight.data = reused[name] if name in reused else _allocate(weight)
        device = self._budget.device
        if device.type != "cpu":
            torch.accelerator.synchronize(device)  # The last layer may still be using that memory.
        reading = self._reader.submit(self._read, self._folder, set(missing))
        self._held |= dict.fromkeys(missing, reading)
        if not allows_threads(device):
            wait([reading])
        return None

    def _read(self, folder: Path, names: set[str]) -> None:
        # On the model's own CUDA stream, each copy would wait for the layer that is computing.
        side = (
            torch.cuda.Stream(self._budget.device) if self._budget.device.type == "cuda" else None
        )
        with side or nullcontext():
            load_weights(self.model, folder, names)
        if side:
            side.synchronize()

    def _surplus(self, place: int, wanted: dict[str, torch.nn.Parameter]) -> list[str]:
        """The weights that must go if `wanted` are to fit: those whose next use is furthest off."""
        excess = self._size_of({*self._held, *wanted}) - self.room
        if excess <= 0:
            return []
        coming = dict.fromkeys(n for s in self._stages[place:] + self._stages[:place] for n in s)
        surplus = []
        for name in reversed(coming):
            if excess > 0 and name in self._held and name not in wanted:
                surplus.append(name)
                excess -= self._weights[name].nbytes
        return surplus

    def _drop(self, names: Iterable[str]) -> None:
        for name in names:
            self._held.pop(name).exception()  # Waits, if it is still being read.
            weight = self._weights[name]
            weight.data = _absent(weight.shape, weight.dtype, weight.device)

    def _size_of(self, names: Iterable[str]) -> int:
        return sum(self._weights[name].nbytes for name in names)

    def _move_to_device(self) -> None:
        shapes = {weight: weight.shape for weight in self._weights.values()}
        for weight in shapes:
            weight.data = weight.new_empty(0)
        cast(Any, self.model).to(self._budget.device)
        for weight, shape in shapes.items():
            weight.data = _absent(shape, weight.dtype, weight.device)


def _kind(weight: torch.Tensor) -> tuple[torch.Size, torch.dtype]:
    return weight.shape, weight.dtype


def _allocate(weight: torch.Tensor) -> torch.Tensor:
    return torch.empty(weight.shape, dtype=weight.dtype, device=weight.device)


@torch.inference_mode(False)
def _absent(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Takes no memory. If a model uses it after all, the result is NaN, which blames nobody."""
    value = torch.nan if dtype.is_floating_point else 0  # Packed values have scales that are NaN.
    return torch.full((), value, dtype=dtype, device=device).expand(shape)
