"""A device rounds so nearly as a CPU does that each accepts the other's groups."""

from dataclasses import replace

import pytest
import torch

from node.model.loading import build_model
from node.proof.sampling import Distributions, gumbel
from node.proof.thresholds import CHECKS, PROFILES, limit
from tests.support.devices import (
    CPU,
    DEVICE,
    assert_products_are_exact,
    findings,
    generate,
    judgements,
    pairs,
)
from tests.support.models import random_model

ROPES = [
    {"rope_type": "default", "rope_theta": 1e6},
    {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0},
]


def test_the_noise_and_the_draws_are_those_of_a_cpu():
    seeds = torch.tensor([0, 1, (1 << 63) - 1])
    positions = torch.tensor([0, 31_999, 131_071])
    noise = gumbel(seeds.to(DEVICE), positions.to(DEVICE), 850).cpu()
    torch.testing.assert_close(noise, gumbel(seeds, positions, 850), atol=1e-5, rtol=1e-5)
    logits = 3 * torch.randn(200, 5000, generator=torch.Generator().manual_seed(0))
    rows = torch.arange(200)
    there = rows.to(DEVICE)
    here = Distributions(logits.to(DEVICE), 0.7).draw(there, there, there).cpu()
    assert Distributions(logits, 0.7).margins(rows, rows, rows, here).max() < 1e-4


@pytest.mark.parametrize("rope", ROPES, ids=lambda rope: rope["rope_type"])
def test_the_position_tables_have_the_bits_of_a_cpus(rope, tmp_path):
    random_model("qwen3", tmp_path, head_dim=128, rope_parameters=dict(rope))
    here, there = (build_model(tmp_path, "fp16", each).model.rotary_emb for each in (DEVICE, CPU))
    assert here.inv_freq.tolist() == there.inv_freq.tolist()
    if rope["rope_type"] == "default":  # Python's own power is right to the last bit of fp32.
        powers = torch.tensor([1e6 ** (n / 64) for n in range(64)])
        assert here.inv_freq.tolist() == (1 / powers).tolist()


def test_a_container_that_turns_tf32_on_changes_nothing(folder_of):
    assert_products_are_exact(folder_of("qwen2"))


@pytest.mark.parametrize(
    ("architecture", "precision"),
    pairs(["qwen3_5_text", "qwen2", "gemma2"], ["fp32", "bf16", "fp16"]),
)
def test_this_device_and_a_cpu_accept_each_others_groups_and_no_forged_one(
    architecture, precision, folder_of, record_property
):
    models = [build_model(folder_of(architecture), precision, each) for each in {DEVICE, CPU}]
    shares = []
    for worker in models:
        assigned = generate(worker)
        swapped = [(replace(a, seeds=a.seeds[::-1]), group) for a, group in assigned]
        for validator in models:
            found = findings(validator, assigned + swapped, precision)
            assert [each.judgement for each in found] == ["accepted"] * 2 + ["fraud"] * 2, found
            shares += [
                each.statistics[name] / limit(PROFILES[precision], "noise", name, 160)
                for each in found[:2]
                for name in CHECKS
            ]
    record_property(
        f"Honest groups, to and from a CPU: {precision}, {architecture}",
        f"at most {max(shares):.2f} of a limit",
    )


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_group_in_16_bits_does_not_pass_for_fp32(precision, folder_of):
    assigned = generate(build_model(folder_of("qwen2"), precision, DEVICE))
    exact = build_model(folder_of("qwen2"), "fp32", DEVICE)
    assert "accepted" not in judgements(exact, assigned, "fp32")
    assert "fraud" not in judgements(exact, assigned, precision)
