import pytest
import torch

from node.proof.recorder import Recorder
from node.proof.toploc import build_proofs


@pytest.mark.parametrize("length", [1, 31, 32, 33, 34, 63, 100])
def test_proofs_ignore_an_overrun_and_a_repeated_position(length):
    hidden = torch.randn(length + 2, 16, generator=torch.Generator().manual_seed(0))
    recorder = Recorder()
    for position in range(length + 2):
        if position < length:
            recorder.add([(7, position)], -hidden[position : position + 1])
        recorder.add([(7, position)], hidden[position : position + 1])
    assert recorder.finish({7: length}) == {7: build_proofs(hidden[:length])}


def test_a_sample_that_overflows_has_no_proofs_and_the_others_keep_theirs():
    hidden = torch.randn(40, 3, 16, generator=torch.Generator().manual_seed(0))
    hidden[5, :2, 3] = torch.inf
    recorder = Recorder()
    for position, rows in enumerate(hidden):
        recorder.add([(sample, position) for sample in range(3)], rows)
    with pytest.raises(FloatingPointError, match="not finite"):
        recorder.finish({0: 40})
    assert recorder.finish({1: 0, 2: 40})[2] == build_proofs(hidden[:, 2])
