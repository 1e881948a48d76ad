"""A few rows times a 4-bit matrix, in one Triton kernel that never writes the expanded matrix.

A decode step is bound by the bytes that it reads. Expanding with torch's own ops moves about twenty
times as many as this does. Triton comes with torch for CUDA, and only such a machine imports this.
"""

import torch
import triton
import triton.language as tl

_OUTPUTS_AT_ONCE = 32
_INPUTS_AT_ONCE = 128


def multiply_packed(rows: torch.Tensor, packed: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """`rows @ expand(packed, scales).T`, with sums in fp32. All three are contiguous matrices."""
    (count, inputs), outputs = rows.shape, len(packed)
    result = rows.new_empty(count, outputs)
    rows_at_once = min(64, max(16, triton.next_power_of_2(count)))
    grid = (triton.cdiv(outputs, _OUTPUTS_AT_ONCE), triton.cdiv(count, rows_at_once))
    tensors = (rows, packed.view(torch.uint8), scales, result)
    kernel[grid](*tensors, count, outputs, inputs, rows_at_once, _OUTPUTS_AT_ONCE, _INPUTS_AT_ONCE)
    return result


@triton.jit(do_not_specialize=["count"])
def kernel(
    rows: tl.tensor,
    pairs: tl.tensor,
    scales: tl.tensor,
    result: tl.tensor,
    count: int,
    outputs: int,
    inputs: tl.constexpr,
    rows_at_once: tl.constexpr,
    outputs_at_once: tl.constexpr,
    inputs_at_once: tl.constexpr,
) -> None:
    """A byte of `pairs` has two values, the first in its low half. 32 values share a scale."""
    output = tl.program_id(0) * outputs_at_once + tl.arange(0, outputs_at_once)[:, None]
    row = tl.program_id(1) * rows_at_once + tl.arange(0, rows_at_once)[:, None]
    total = tl.zeros((rows_at_once, outputs_at_once), tl.float32)
    for start in range(0, inputs, inputs_at_once):
        column = start + tl.arange(0, inputs_at_once)[None, :]
        byte = start // 2 + tl.arange(0, inputs_at_once // 2)[None, :]
        group = start // 32 + tl.arange(0, inputs_at_once // 32)[None, :]
        values = tl.load(rows + row * inputs + column, (row < count) & (column < inputs), 0.0)
        has_byte = (output < outputs) & (byte < inputs // 2)
        pair = tl.load(pairs + output * (inputs // 2) + byte, has_byte, 0)
        has_group = (output < outputs) & (group < inputs // 32)
        scale = tl.load(scales + output * (inputs // 32) + group, has_group, 0.0)
        steps = tl.interleave(pair & 15, pair >> 4).to(tl.float32) - 8
        steps = tl.reshape(steps, (outputs_at_once, inputs_at_once // 32, 32))
        weights = tl.reshape(steps * scale[:, :, None], (outputs_at_once, inputs_at_once))
        total = tl.dot(values, tl.trans(weights.to(values.dtype)), total)
    place = tl.trans(output)
    tl.store(result + row * outputs + place, total, (row < count) & (place < outputs))
