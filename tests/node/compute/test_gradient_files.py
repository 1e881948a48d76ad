import numpy as np
import pytest
import torch
from msgspec.structs import replace

from node.compute.gradient_files import MAX_PIECE_SIZE, GradientFiles
from node.errors import Refused
from node.model.gradient import Gradient
from node.protocol.gradients import MAX_JOB_TOKENS, PIECE_SIZE, WeightedSample
from node.protocol.pool import MAX_FILES_SIZE
from node.protocol.run import Lora
from tests.support.network import RECIPE

COUNT = PIECE_SIZE // 2 + 3


def files_of(precision, parameters=COUNT):
    return GradientFiles(replace(RECIPE, precision=precision, lora=Lora(8, 32, (), parameters)))


@pytest.mark.parametrize(("precision", "dtype"), [("fp32", "float32"), ("fp16", "bfloat16")])
def test_a_vector_is_rounded_as_torch_does_and_no_nan_is_lost(precision, dtype):
    values = np.random.default_rng(0).integers(0, 1 << 32, COUNT, np.uint32)
    values[:3] = 0x7FFFFFFF, 0xFFFFFFFF, 0x3F808000  # CUDA's NaN, its negative, and a tie.
    values = values.view(np.float32)
    files = files_of(precision)
    pieces = files.write_vector(values)
    assert len(pieces) == files.pieces > 1
    assert max(map(len, pieces)) <= MAX_PIECE_SIZE
    expected = torch.from_numpy(values).to(getattr(torch, dtype)).float().numpy()
    np.testing.assert_array_equal(files.read_vector(pieces), expected)
    for wrong in (pieces[1:], pieces[::-1], [b""] * len(pieces)):
        with pytest.raises(Refused):
            files.read_vector(wrong)


def test_only_an_adapter_of_a_size_that_a_line_can_carry_is_shared():
    assert files_of("bf16", 134_000_000).can_travel  # Rank 16 on a 32B model.
    assert not files_of("bf16", 300_000_000).can_travel
    assert not GradientFiles(RECIPE).can_travel


def test_the_largest_job_fits_a_message():
    longest = WeightedSample((1 << 23,), (1 << 23,) * 32_767, (), 1.0, 1.0, bytes(2 * 32_767))
    file = files_of("bf16").write_samples([longest])
    assert len(file) * MAX_JOB_TOKENS / longest.length < MAX_FILES_SIZE
    assert files_of("bf16").read_samples(file) == [longest]


@pytest.mark.parametrize("changed", [1, 1000, 1_000_000])
def test_a_sketch_keeps_the_distance_however_few_values_make_it(changed):
    values = np.random.default_rng(0).standard_normal(1_000_000, np.float32)
    other = values.copy()
    other[:changed] += 1
    found = np.linalg.norm(Gradient(other, ()).sketch - Gradient(values, ()).sketch)
    assert found == pytest.approx(changed**0.5, rel=0.05)
