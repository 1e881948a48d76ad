"""Weights in 4 bits, in the format W4A16 of compressed-tensors: symmetric, in groups of 32.

A weight is a whole number from -8 to 7, times its group's scale. Every scale has at most 4
significant bits, so that product is exact in fp32, fp16 and bf16. However a library or a device
expands the weights, it therefore gets the same values, and honest machines agree as in 16 bits.
"""

import logging
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch

from node.errors import cause_of
from node.model.products import multiplies_in, multiply, through_frozen

GROUP = 32
#: A matrix `NAME.weight` is stored as three tensors, whose names add these endings.
PACKED, SCALE, SHAPE = "_packed", "_scale", "_shape"
_VALUES_A_WORD = 8
_LOWEST, _HIGHEST = -8, 7
_SCALE_BITS = 4
# Between these, every multiple of a scale is a normal number of fp16.
_SMALLEST_SCALE, _LARGEST_SCALE = 2.0**-14, 7680.0
# Of the scale that just reaches a group's largest weight. A smaller one clips that weight, but
# gives the others finer steps, so each is tried.
_SCALE_SHARES = (1.06, 1.0, 0.94, 0.87, 0.8)
# With more rows, a product takes so long that expanding its matrix first costs little.
_MOST_FUSED_ROWS = 256

log = logging.getLogger(__name__)


def quantise(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A matrix as its packed values and its scales. Each group takes the scale of least error."""
    groups = weight.float().unflatten(1, (-1, GROUP))
    lowest, highest = torch.aminmax(groups, dim=2, keepdim=True)
    reaching = torch.maximum(highest / _HIGHEST, lowest / _LOWEST)
    if not bool((reaching <= _LARGEST_SCALE).all()):  # NaN compares as false.
        raise FloatingPointError("it has a weight that is not finite in 16 bits")
    tried = torch.stack([_rounded_scales(reaching * share) for share in _SCALE_SHARES])
    errors = [_steps(groups, each).mul_(each).sub_(groups).norm(dim=2) for each in tried]
    scales = tried.gather(0, torch.stack(errors).argmin(0)[None, ..., None])[0]
    nibbles = _steps(groups, scales).sub_(_LOWEST).to(torch.uint8).flatten(1)
    packed = (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).view(torch.int32)
    return packed, scales[..., 0].bfloat16()


def _rounded_scales(scales: torch.Tensor) -> torch.Tensor:
    mantissas, exponents = torch.frexp(scales.clamp(_SMALLEST_SCALE, _LARGEST_SCALE))
    return torch.ldexp((mantissas * 2**_SCALE_BITS).round(), exponents - _SCALE_BITS)


def _steps(groups: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return (groups / scales).round_().clamp_(_LOWEST, _HIGHEST)


def expand(packed: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """The matrix, in the type of its scales."""
    pairs = packed.view(torch.uint8)
    if pairs.is_cpu:  # It interleaves slowly, so each value is moved to its own byte by a shift.
        wide = pairs.to(torch.int16)
        nibbles = wide.bitwise_or_(wide << 4).bitwise_and_(0x0F0F)
    else:
        nibbles = torch.stack((pairs & 0x0F, pairs >> 4), 2)
    steps = nibbles.view(torch.int8).view(len(packed), -1, GROUP).add_(_LOWEST)
    return steps.to(scales.dtype).mul_(scales[..., None]).flatten(1)


def stored_parts(key: str, matrix: torch.Tensor) -> dict[str, torch.Tensor]:
    """Empty tensors like the three that store this matrix, by their names."""
    rows, columns = matrix.shape
    return {
        key + PACKED: matrix.new_empty(rows, columns // _VALUES_A_WORD, dtype=torch.int32),
        key + SCALE: matrix.new_empty(rows, columns // GROUP, dtype=torch.bfloat16),
        key + SHAPE: matrix.new_empty(2, dtype=torch.int64),
    }


def expanded_shape(packed: torch.Size, scales: torch.Size | None) -> torch.Size | None:
    """None if tensors of these shapes do not make a matrix."""
    match tuple(packed), tuple(scales or ()):
        case (rows, words), (same, groups) if (
            rows == same and words * _VALUES_A_WORD == groups * GROUP
        ):
            return torch.Size((rows, groups * GROUP))
    return None


class Int4Linear(torch.nn.Module):
    """Takes the place of a linear layer, and expands its matrix only while it is used."""

    def __init__(self, dense: torch.nn.Linear) -> None:
        super().__init__()
        self.out_features, self.in_features = dense.weight.shape
        packed, scales, _ = stored_parts("weight", dense.weight).values()
        self.weight_packed = torch.nn.Parameter(packed, requires_grad=False)
        self.weight_scale = torch.nn.Parameter(torch.empty_like(scales, dtype=dense.weight.dtype))
        self.bias = dense.bias

    @property
    def weight(self) -> torch.Tensor:
        """For the architectures that multiply by a layer's matrix themselves."""
        return expand(self.weight_packed, self.weight_scale)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return through_frozen(inputs, self._product, self._matrix)

    def _product(self, inputs: torch.Tensor) -> torch.Tensor:
        rows = inputs.flatten(0, -2)
        is_few = rows.is_cuda and len(rows) <= _MOST_FUSED_ROWS
        if not (is_few and (fused := fused_product(rows.dtype, rows.device))):
            return multiply(inputs, self._matrix(), self.bias)
        product = fused(rows.contiguous(), self.weight_packed, self.weight_scale)
        product = product if self.bias is None else product.add_(self.bias)
        return product.view(*inputs.shape[:-1], -1)

    def _matrix(self) -> torch.Tensor:
        scales: torch.Tensor = self.weight_scale
        if scales.is_cpu:
            scales = scales.to(multiplies_in(scales.dtype))
        return expand(self.weight_packed, scales)


@cache
def fused_product(dtype: torch.dtype, device: torch.device) -> Callable[..., torch.Tensor] | None:
    """The product of `node.model.int4_kernel`, if that builds here and gives the right result."""
    if dtype == torch.float32:
        return None
    generator = torch.Generator().manual_seed(0)
    packed, scales = quantise(torch.randn(40, 160, generator=generator))
    rows = torch.randn(3, 160, generator=generator).to(dtype)
    expected = rows.float() @ expand(packed, scales.float()).T
    try:
        from node.model.int4_kernel import multiply_packed

        found = multiply_packed(rows.to(device), packed.to(device), scales.to(device, dtype))
        if not (found.cpu() - expected).norm() <= torch.finfo(dtype).eps * expected.norm():
            raise ArithmeticError("its result is wrong")
    except Exception as error:  # Triton has no one kind of error for a missing compiler or card.
        cause = cause_of(error).partition("\n")[0]
        log.warning("decoding 4-bit weights without their kernel, which is much slower: %s", cause)
        return None
    return multiply_packed


def can_hold(module: torch.nn.Module) -> bool:
    return type(module) is torch.nn.Linear and module.in_features % GROUP == 0


def quantization_config(left_out: Iterable[str]) -> dict[str, Any]:
    """For a config.json. `left_out` names the linear layers that stay in 16 bits."""
    weights = {
        "type": "int",
        "num_bits": 4,
        "symmetric": True,
        "strategy": "group",
        "group_size": GROUP,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": list(left_out),
    }


def is_int4(quantisation: dict[str, Any] | None) -> bool:
    """Whether it is what `quantization_config` gives. Another tool's scales would not be exact."""
    return (quantisation or {}) | {"ignore": []} == quantization_config([])
