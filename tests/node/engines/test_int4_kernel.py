"""In `make test-vllm`, whose environment has Triton. Its interpreter runs the kernel on a CPU."""

import os
import subprocess
import sys

import pytest
import torch

from node.model import int4

pytestmark = pytest.mark.vllm

COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from node.model.int4_kernel import kernel

sizes = {"inputs": 4096, "rows_at_once": 16, "outputs_at_once": 32, "inputs_at_once": 128}
for card, kind in ((75, "*fp16"), (86, "*fp16"), (89, "*bf16"), (90, "*bf16")):
    types = dict(zip(kernel.arg_names, (kind, "*u8", kind, kind, "i32", "i32")))
    source = ASTSource(kernel, types | dict.fromkeys(sizes, "constexpr"), sizes)
    assert triton.compile(source, GPUTarget("cuda", card, 32)).asm["cubin"]
"""


@pytest.mark.parametrize(
    ("count", "outputs", "inputs"), [(1, 32, 32), (17, 40, 288), (70, 64, 128)]
)
def test_the_kernel_multiplies_by_exactly_the_expanded_matrix(count, outputs, inputs):
    fused = int4.fused_product(torch.float16, torch.device("cpu"))
    generator = torch.Generator().manual_seed(0)
    packed, scales = int4.quantise(torch.randn(outputs, inputs, generator=generator))
    matrix = int4.expand(packed, scales.half())
    assert torch.equal(fused(torch.eye(inputs).half(), packed, scales.half()).T, matrix)
    rows = torch.randn(count, inputs, generator=generator).half()
    expected = (rows.float() @ matrix.float().T).half()
    torch.testing.assert_close(fused(rows, packed, scales.half()), expected)


def test_it_compiles_for_nvidias_cards(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", COMPILE], env=environment, check=True)
