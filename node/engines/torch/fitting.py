"""Whether a model is held whole or streamed, and how much memory is then left for generating."""

import logging
import math
from pathlib import Path

import torch

from node.engines.torch.engine import TorchEngine
from node.errors import UserError
from node.model.loading import build_model, empty_model
from node.model.memory.budget import MemoryBudget
from node.model.memory.footprint import pack_tokens
from node.model.memory.needs import Needs
from node.model.memory.stream import Stream
from node.model.stored_adapter import adapter_parameters
from node.protocol.run import Precision

log = logging.getLogger(__name__)


class StreamedEngine(TorchEngine):
    """An engine that reads the checkpoint for every token, for when speed does not matter."""

    def __init__(self, stream: Stream, room: int) -> None:
        super().__init__(stream.model, room, packs=False)
        self._stream = stream

    def load(self, folder: Path) -> None:
        self._stream.load(folder)


def fit_engine(
    folder: Path,
    precision: Precision,
    budget: MemoryBudget,
    longest: int,
    generates: bool,
    packs: bool = True,
) -> TorchEngine:
    """An engine whose model is whole if there is room for that and for `longest` tokens.

    Only a limit that the user has set refuses a model. Without one the work is tried, since the
    longest sample may never come. Without `packs`, no weight is held twice.
    """
    needs = Needs.of(folder, precision, budget.device, longest, adapter_parameters(folder))
    free = budget.free()
    footprint = needs.footprint
    cache = needs.cache if generates else 0
    if budget.limit:
        whole = needs.generating if generates else needs.whole
        _check_limit(budget, min(whole, needs.streamed + cache), longest)
        if whole <= free:
            model = build_model(folder, precision, budget.device)
            # A cache on CUDA counts its own prefills. Elsewhere nothing but this keeps the limit.
            room = free - (needs.model if budget.device.type == "cuda" else needs.whole)
            return TorchEngine(model, room, packs and room >= 4 * needs.cache, longest)
    elif needs.whole <= free or (
        footprint.whole(pack_tokens(budget.device)) <= free and (generates or needs.streamed > free)
    ):
        return TorchEngine(build_model(folder, precision, budget.device), None, packs, longest)

    log.warning(
        "the model needs %.1f GB and has room for %.1f, so its layers are streamed%s",
        needs.whole / 1e9,
        max(free, 0) / 1e9,
        "; generating will be slow" if generates else "",
    )
    model = empty_model(folder, precision, torch.device("cpu")).requires_grad_(False)
    stream = Stream(model, budget)
    stream.load(folder)
    # What is left over goes half to more samples, and half to layers that need not be read again.
    spare = max(0, free - needs.streamed - cache)
    room = cache + spare // 2
    stream.room = footprint.layer + spare // 2
    return StreamedEngine(stream, room)


def enough_for(needed: float) -> str:
    """In GB, rounded up, with some to spare for a process that starts a little larger next time."""
    return f"{math.ceil(needed / 1e8 + 0.2) / 10:.1f}"


def _check_limit(budget: MemoryBudget, needed: int, longest: int) -> None:
    if not budget.limit:
        return
    least = budget.used() + needed
    if least > budget.limit:
        raise UserError(
            f"--max-memory {budget.limit / 1e9:g} is too small for one layer of the model and a "
            f"sample of {longest} tokens; {enough_for(least)} would do"
        )
