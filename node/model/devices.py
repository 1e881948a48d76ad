"""Which device computes, and what makes every device round as nearly alike as it can."""

import logging
import os
import threading
from collections.abc import Callable, Sequence
from functools import cache
from itertools import count
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.overrides import TorchFunctionMode

from node.errors import cause_of
from node.runtime.hardware import visible_cards

_POWERS = (torch.exp, torch.pow, torch.Tensor.pow, torch.Tensor.__pow__, torch.Tensor.__rpow__)
_PASSES_KEPT = 32

#: Held to capture a CUDA graph, during which no thread may wait for the device, and so also by a
#: second thread while it reads from there.
alone_on_device = threading.Lock()

log = logging.getLogger(__name__)
_passes = count(1)


def best_device(name: str = "auto") -> torch.device:
    """The device for `name`, which is what the user gave to --device."""
    if name != "auto":
        return torch.device(name)
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None and torch.version.cuda:
        _tell_why_not_cuda()
    return device or torch.device("cpu")


@cache
def _tell_why_not_cuda() -> None:
    """For the causes that show only once torch tries. `why_card_is_unusable` knows the others."""
    if cards := visible_cards():
        try:
            torch.cuda.init()
        except RuntimeError as error:
            log.warning(
                "computing on the CPU, since torch cannot use the %s (%s); restart the machine",
                cards[0].name,
                cause_of(error).partition("\n")[0],
            )


def name_of(device: torch.device) -> str:
    if device.type == "cuda":
        return f"the {torch.cuda.get_device_name(device)}"
    return {"cpu": "the CPU", "mps": "the Mac's GPU"}.get(device.type, device.type)


def pin_numerics() -> None:
    """Turns off the shortcuts that would make an honest GPU look like a cheat, for this process."""
    # NVIDIA's containers turn TF32 on, which keeps 10 of the 23 bits of an fp32 product's inputs.
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    # With partial sums in 16 bits, a row's result would depend on the number of rows.
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    # cuDNN's attention builds a plan for each length that it meets, and ours never repeat.
    torch.backends.cuda.enable_cudnn_sdp(False)


def lacks_bf16(device: torch.device) -> bool:
    """Whether it is a T4 or an RTX 20, which has bf16 in neither attention nor mixed products."""
    is_here = device.type == "cuda" and torch.cuda.is_available()
    return is_here and torch.cuda.get_device_capability(device) < (8, 0)


def count_new_shapes(device: torch.device) -> None:
    """Call it for a pass whose shapes will not repeat.

    MPS compiles a graph for each shape, and keeps them all until it is told to empty its cache.
    """
    if device.type == "mps" and next(_passes) % _PASSES_KEPT == 0:
        torch.mps.empty_cache()


def allows_threads(device: torch.device) -> bool:
    """Whether two threads may use it at once. MPS would abort the process."""
    return device.type != "mps"


def send(values: Sequence[object] | NDArray[np.int64], device: torch.device) -> torch.Tensor:
    """Whole numbers, on the device. Only CUDA copies them safely without waiting for its work."""
    return torch.as_tensor(values, dtype=torch.int64).to(device, non_blocking=device.type == "cuda")


class ExactPowers(TorchFunctionMode):
    """Within this, powers of a CPU's fp32 tensors are made in fp64, and rounded once.

    Rotary frequencies are powers, whose last bit otherwise differs from one machine to the next.
    An angle is a frequency times a position, so that error grows with the length of an answer.
    """

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func in _POWERS and not kwargs and result.dtype == torch.float32 and result.is_cpu:
            return func(
                *(each.double() if torch.is_tensor(each) else each for each in args)
            ).float()
        return result
