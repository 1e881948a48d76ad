"""The matrix products of linear layers, with their gradients.

On a CPU they go to oneDNN. torch's own choice is MKL, which is half as fast on AMD's processors.
Where a CPU lacks 16-bit products, a matrix is widened while it is used, and the result is rounded.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, cast

import torch
from torch.nn.functional import linear

ONEDNN: Any = torch.ops.mkldnn
#: A smaller matrix is multiplied in less time than a call to oneDNN takes.
FEWEST_WEIGHTS = 1 << 16


@cache
def multiplies_in(dtype: torch.dtype) -> torch.dtype:
    """The type in which this CPU is quickest to multiply values of that one."""
    if not torch.backends.mkldnn.is_available():
        return torch.float32
    if dtype == torch.bfloat16 and ONEDNN._is_mkldnn_bf16_supported():
        return dtype
    return dtype if dtype == torch.float16 and ONEDNN._is_mkldnn_fp16_supported() else torch.float32


def multiply(
    inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """`inputs @ weight.T + bias`, in the type of the inputs. It has no gradient."""
    if not _suits_onednn(inputs, weight):
        return linear(inputs, weight.to(inputs.dtype), bias)
    dtype = multiplies_in(inputs.dtype)
    product = ONEDNN._linear_pointwise.default(
        inputs.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype), "none", [], ""
    )
    return cast(torch.Tensor, product.to(inputs.dtype))


def _suits_onednn(inputs: torch.Tensor, weight: torch.Tensor) -> bool:
    is_large = weight.numel() >= FEWEST_WEIGHTS and inputs.numel() > 0
    return inputs.is_cpu and is_large and torch.backends.mkldnn.is_available()


class CpuLinear(torch.nn.Linear):
    """A linear layer whose products are those of `multiply`."""

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if not _suits_onednn(inputs, self.weight) or torch.is_autocast_enabled("cpu"):
            return super().forward(inputs)
        if not torch.is_grad_enabled():
            return multiply(inputs, self.weight, self.bias)
        return cast(torch.Tensor, cast(Any, _Linear).apply(inputs, self.weight, self.bias))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        _, weight_learns, _ = context.needs_input_grad
        context.save_for_backward(inputs if weight_learns else None, weight)
        return multiply(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        of_inputs, of_weight, of_bias = context.needs_input_grad
        rows = gradients[0].flatten(0, -2)
        return (
            multiply(gradients[0], weight.T) if of_inputs else None,
            multiply(rows.T, inputs.flatten(0, -2).T) if of_weight else None,
            rows.sum(0) if of_bias else None,
        )


def through_frozen(
    inputs: torch.Tensor,
    forward: Callable[[torch.Tensor], torch.Tensor],
    weight: Callable[[], torch.Tensor],
) -> torch.Tensor:
    """`forward(inputs)`, for a linear layer that does not learn.

    The backward pass asks for the `weight` anew, so nothing is kept for it meanwhile.
    """
    if not (inputs.requires_grad and torch.is_grad_enabled()):
        return forward(inputs)
    return cast(torch.Tensor, cast(Any, _Frozen).apply(inputs, forward, weight))


class _Frozen(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        inputs: torch.Tensor,
        forward: Callable[[torch.Tensor], torch.Tensor],
        weight: Callable[[], torch.Tensor],
    ) -> torch.Tensor:
        context.weight = weight
        context.dtype = inputs.dtype
        return forward(inputs)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return multiply(gradients[0].to(context.dtype), context.weight().T), None, None
