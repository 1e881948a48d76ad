"""Faster products for a CPU, whose usual ones are tuned for many more rows than a decoder has.

oneDNN multiplies half again as fast by weights that it has laid out itself. That takes a second
copy of them, so it is done only where there is room, and the model's own are left as they are.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from transformers import PreTrainedModel

from node.model.loading import knows_attention
from node.model.products import FEWEST_WEIGHTS, ONEDNN, CpuLinear, multiplies_in
from node.runtime.watchdog import report_progress

_USUAL_ROWS = 64
# Each architecture that takes our attention calls these layers in this order, with one input.
_SAME_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


class PrepackedLinears:
    """Copies of a model's linear layers, in oneDNN's layout.

    `size` is the bytes that the copies take, which is 0 if `room` is too small for them.
    """

    def __init__(self, model: PreTrainedModel, room: int) -> None:
        usable = model.device.type == "cpu" and torch.backends.mkldnn.is_available()
        # In fp16 the head's result stays in fp32.
        head = model.get_output_embeddings() if model.dtype == torch.float16 else None
        groups = _linears_by_input(model) if usable else ()
        products = [
            _Product(linears, stays_wide=linears[0] is head)
            for linears in groups
            if sum(each.weight.numel() for each in linears) >= FEWEST_WEIGHTS
        ]
        fits = sum(each.size for each in products) <= room
        self._products = products if fits else []
        self.size = sum(each.size for each in self._products)
        self._forwards = [
            (vars(linear), partial(product.part, number), linear.forward)
            for product in self._products
            for number, linear in enumerate(product.linears)
        ]

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """The copies are made, or made again, from the weights as they are now."""
        for each in self._products:
            each.refresh()
        try:
            for attributes, packed, _ in self._forwards:
                attributes["forward"] = packed
            yield
        finally:
            for attributes, _, own in self._forwards:
                attributes["forward"] = own


def _linears_by_input(model: PreTrainedModel) -> Iterator[list[CpuLinear]]:
    fusable = _SAME_INPUT if knows_attention(model) else ()
    for module in model.modules():
        linears = {n: m for n, m in module.named_children() if type(m) is CpuLinear}
        for names in fusable:
            if linears.keys() >= set(names) and len({linears[n].bias is None for n in names}) == 1:
                yield [linears.pop(name) for name in names]
        yield from ([each] for each in linears.values())


class _Product:
    """Layers that take one input, in this order, as one matrix.

    Most CPUs lack 16-bit products. There the copy is fp32, and the result is rounded.
    """

    def __init__(self, linears: list[CpuLinear], stays_wide: bool) -> None:
        self.linears = linears
        own = linears[0].weight.dtype
        self._result = torch.float32 if stays_wide else own
        self._dtype = multiplies_in(self._result)
        self.size = sum(each.weight.numel() for each in linears) * self._dtype.itemsize
        self._widths = [each.out_features for each in linears]
        self._made_from: list[tuple[int, int]] = []
        self._parts: list[torch.Tensor] = []

    def refresh(self) -> None:
        now = [(p.data_ptr(), p._version) for m in self.linears for p in m.parameters(False)]
        if self._made_from != now:
            weight = torch.cat([each.weight.to(self._dtype) for each in self.linears])
            self._packed = ONEDNN._reorder_linear_weight(weight, _USUAL_ROWS)
            biases = [each.bias.data for each in self.linears if each.bias is not None]
            self._bias = torch.cat(biases).to(self._dtype) if biases else None
            self._made_from = now
            report_progress()

    def part(self, number: int, inputs: torch.Tensor) -> torch.Tensor:
        """The first layer's call makes the results of them all."""
        if number == 0:
            product = ONEDNN._linear_pointwise.default(
                inputs.to(self._dtype), self._packed, self._bias, "none", [], ""
            )
            self._parts = list(product.to(self._result).split_with_sizes(self._widths, -1))
        return self._parts.pop(0)
