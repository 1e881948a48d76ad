import pytest
import torch

from node.model.loading import DTYPES
from node.model.products import CpuLinear


@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize(("precision", "error"), [("fp32", 1e-6), ("fp16", 1e-3), ("bf16", 1e-2)])
def test_a_layer_and_its_gradients_are_those_of_torchs_own(precision, error, learns):
    torch.manual_seed(0)
    layer = CpuLinear(256, 320, dtype=DTYPES[precision]).requires_grad_(learns)
    exact = torch.nn.Linear(256, 320, dtype=torch.float64).requires_grad_(learns)
    exact.load_state_dict(layer.state_dict())
    inputs, slopes = (torch.randn(2, 9, width).to(DTYPES[precision]) for width in (256, 320))

    def results(each):
        own = inputs.to(each.weight.dtype).requires_grad_()
        output = each(own)
        wanted = [own, *(each.parameters() if learns else ())]
        return [output, *torch.autograd.grad(output, wanted, slopes.to(output.dtype))]

    for found, expected in zip(results(layer), results(exact), strict=True):
        assert found.dtype == DTYPES[precision]
        assert (found - expected).norm() <= error * expected.norm()
