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
