import pytest
import torch

from node.engines.vllm.logits import SeededLogitsProcessor, SeededSequence
from node.model.devices import best_device
from node.proof.sampling import Distributions
from node.proof.toploc import build_proofs
from node.protocol.run import Sampling


def test_only_the_rows_of_samples_in_hand_are_drawn_for_and_proved():
    torch.manual_seed(0)
    device = best_device()
    hidden = torch.randn(40, 4, 16, device=device)
    logits = torch.randn(40, 4, 600, device=device)
    processor = SeededLogitsProcessor()
    processed = logits.clone()
    processor.add(
        {"early": SeededSequence(0, 11, 5), "late": SeededSequence(1, (1 << 63) - 1, 9)},
        Sampling(1, 40, 0.7),
    )
    for step in range(40):
        late = ("late", 9 + step - 10) if step >= 10 else None
        rows = [late, ("another's", 3), ("early", 5 + step), None]
        processor.step(rows, hidden[step], processed[step])
    for row, first, seed in ((2, 0, 11), (0, 10, (1 << 63) - 1)):
        places = torch.arange(40 - first, device=device)
        seeds = torch.full_like(places, seed)
        drawn = Distributions(logits[first:, row], 0.7).draw(places, seeds, places)
        assert torch.equal(processed[first:, row].argmax(1), drawn)
    assert int((processed != logits).sum()) == 70
    assert processor.finish({"late": 29}) == [(build_proofs(hidden[10:39, 0]), b"")]
    assert processor.finish({"early": 40}) == [(build_proofs(hidden[:, 2]), b"")]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs an NVIDIA GPU")
def test_a_step_does_not_wait_for_the_gpu():
    hidden = torch.randn(2, 16, device="cuda")
    logits = torch.randn(2, 600, device="cuda")
    processor = SeededLogitsProcessor()
    processor.add({"only": SeededSequence(0, 11, 5)}, Sampling(1, 1, 1.0))
    torch.cuda.set_sync_debug_mode("error")
    try:
        processor.step([None, ("only", 5)], hidden, logits)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert logits.isinf().sum(1).tolist() == [0, 1]
