import random

import pytest
import torch

from node.model.loading import build_model
from node.model.memory.footprint import Footprint
from node.model.prefill import Sample, prefill
from tests.support.allocations import peak_of
from tests.support.models import random_model

TOKENS = 1500
MIXTURE = {"num_experts_per_tok": 4, "moe_intermediate_size": 96}
LINEAR = {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "linear_num_value_heads": 8}


@pytest.mark.parametrize(
    ("architecture", "precision", "settings"),
    [
        ("qwen2", "fp32", {}),
        ("qwen2", "bf16", {}),
        ("phi3", "bf16", {"sliding_window": 700}),
        ("gemma2", "bf16", {}),
        ("qwen3_moe", "bf16", MIXTURE),
        ("qwen3_5_text", "bf16", LINEAR),
        ("starcoder2", "bf16", {"sliding_window": 700}),
        ("bloom", "fp32", {}),
    ],
)
def test_a_pass_takes_no_more_than_its_estimate(architecture, precision, settings, tmp_path):
    random_model(architecture, tmp_path, width=256, intermediate_size=1024, **settings)
    model = build_model(tmp_path, precision)
    footprint = Footprint.of(model, model.device)
    sample = Sample((1,), tuple(random.choices(range(300), k=TOKENS)))
    with torch.inference_mode():
        peak = peak_of(lambda: list(prefill(model, [sample])))
    estimate = footprint.waiting(TOKENS) + footprint.working(TOKENS)
    assert estimate / 4 < peak <= estimate
