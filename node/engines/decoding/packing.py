"""Faster products for a CPU, whose usual ones are tuned for many more rows than a decoder has.

oneDNN multiplies several times faster by weights that it has laid out itself. That takes a second
copy of them, so it is done only where there is room, and the model's own are left as they are.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import PreTrainedModel

from node.runtime.watchdog import report_progress

# A smaller matrix is multiplied in less time than a call to oneDNN takes.
_FEWEST_WEIGHTS = 1 << 16
_USUAL_ROWS = 64

_ONEDNN: Any = torch.ops.mkldnn


class Packing:
    """`size` is the bytes that the copies take, which is 0 if `room` is too small for them."""

    def __init__(self, model: PreTrainedModel, room: int) -> None:
        linears = [
            each
            for each in model.modules()
            if type(each) is torch.nn.Linear and each.weight.numel() >= _FEWEST_WEIGHTS
        ]
        usable = model.device.type == "cpu" and torch.backends.mkldnn.is_available()
        # In fp16 the head's result stays in fp32.
        head = model.get_output_embeddings() if model.dtype == torch.float16 else None
        products = [_Product(each, each is head) for each in linears if usable]
        size = sum(each.size for each in products)
        self._products, self.size = (products, size) if size <= room else ([], 0)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """The copies are made, or made again, from the weights as they are now."""
        before: list[Callable[..., Any]] = [each.linear.forward for each in self._products]
        try:
            for each in self._products:
                each.refresh()
                vars(each.linear)["forward"] = each
            yield
        finally:
            for each, forward in zip(self._products, before, strict=True):
                vars(each.linear)["forward"] = forward


class _Product:
    """Most CPUs lack 16-bit products. There the copy is fp32, and the result is rounded."""

    def __init__(self, linear: torch.nn.Linear, stays_wide: bool) -> None:
        self.linear = linear
        own = linear.weight.dtype
        self._result = torch.float32 if stays_wide else own
        self._dtype = own if _is_native(self._result) else torch.float32
        self.size = linear.weight.numel() * self._dtype.itemsize
        self._made_from: tuple[int, int] | None = None

    def refresh(self) -> None:
        weight = self.linear.weight
        if self._made_from != (now := (weight.data_ptr(), weight._version)):
            self._packed = _ONEDNN._reorder_linear_weight(weight.to(self._dtype), _USUAL_ROWS)
            self._made_from = now
            report_progress()

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        bias = None if self.linear.bias is None else self.linear.bias.to(self._dtype)
        product = _ONEDNN._linear_pointwise(
            inputs.to(self._dtype), self._packed, bias, "none", [], ""
        )
        result: torch.Tensor = product.to(self._result)
        return result


def _is_native(dtype: torch.dtype) -> bool:
    if dtype == torch.bfloat16:
        return bool(_ONEDNN._is_mkldnn_bf16_supported())
    return dtype == torch.float16 and bool(_ONEDNN._is_mkldnn_fp16_supported())
