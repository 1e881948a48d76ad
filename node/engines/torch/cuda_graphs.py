"""A decode step as a CUDA graph, which the GPU replays with one launch in place of a thousand."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import torch

from node.engines.batch_size import bucket_of
from node.errors import cause_of
from node.model.devices import alone_on_device
from node.model.loading import is_out_of_memory

#: From a batch's state, which has a column for each row and is advanced in place, to the drawn
#: tokens and their hidden states.
Step = Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]

# Of the hidden states' norm. The same kernels should agree to the bit, and a wrong read gives 1.
_TOLERANCE = 0.01

log = logging.getLogger(__name__)


@dataclass
class _Graph:
    """A captured step, with the tensors that each replay reads and overwrites."""

    graph: torch.cuda.CUDAGraph
    state: torch.Tensor
    outputs: tuple[torch.Tensor, torch.Tensor]
    is_checked: bool = False


class StepGraphs:
    """Runs a step by a graph for each shape of its state.

    A shape's first step runs plainly and is captured. Its second runs both ways, and the two are
    compared. If the capture or the comparison fails, all later steps run plainly.
    """

    def __init__(self) -> None:
        self.is_in_use = True
        self.forget()

    def forget(self) -> None:
        """Call it when a tensor that the step reads has moved."""
        self._graphs: dict[torch.Size, _Graph] = {}
        self._too_large: set[torch.Size] = set()

    def run(self, step: Step, state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if not self.is_in_use or state.shape in self._too_large:
            return step(state)
        graph = self._graphs.get(state.shape)
        if graph is None:
            return self._run_and_capture(step, state)
        graph.state.copy_(state)
        graph.graph.replay()
        tokens, hidden = (each.clone() for each in graph.outputs)
        if graph.is_checked:
            state.copy_(graph.state)
            return tokens, hidden
        plain = step(state)  # Last, so that what stays in the cache is what this wrote.
        expected = plain[1].float()
        if (hidden - expected).norm() <= _TOLERANCE * expected.norm():
            graph.is_checked = True
        elif expected.isfinite().all():
            self._give_up("its result differs from the plain step's")
        return plain

    def _run_and_capture(
        self, step: Step, state: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        before = state.clone()
        try:
            with alone_on_device:
                # A wait would break the capture, which leaves torch's allocator unusable.
                with _without_waits():
                    plain = step(state)
                self._graphs[state.shape] = self._capture(step, before.clone())
            return plain
        except RuntimeError as error:
            if not is_out_of_memory(error):
                self._give_up(cause_of(error).partition("\n")[0])
            elif state.shape[1] > bucket_of(1):
                raise  # A smaller batch with a graph is faster than this one without.
            else:
                self._too_large.add(state.shape)
        return step(state.copy_(before))

    def _capture(self, step: Step, state: torch.Tensor) -> _Graph:
        torch.cuda.empty_cache()  # While it captures, the allocator cannot give idle blocks back.
        graph = torch.cuda.CUDAGraph()
        # One replay ends before the next begins, so all can share their working memory.
        pool = next((each.graph.pool() for each in self._graphs.values()), None)
        with torch.cuda.stream(_capturing_stream(state.device)):
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                outputs = step(state)
            finally:
                graph.capture_end()
        return _Graph(graph, state, outputs)

    def _give_up(self, cause: str) -> None:
        log.warning("decoding without a CUDA graph, which is slower: %s", cause)
        self.is_in_use = False
        self.forget()


@cache
def _capturing_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same one, since cuBLAS keeps a workspace for each stream that it has met."""
    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream):  # Makes that workspace outside any graph's memory.
        square = torch.zeros(16, 16, device=device)
        torch.nn.functional.linear(square @ square, square, square[0])
    stream.synchronize()
    return stream


@contextmanager
def _without_waits() -> Iterator[None]:
    """Anything that would wait for the GPU raises a `RuntimeError` instead."""
    with warnings.catch_warnings(action="ignore"):  # It warns that it is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
