import json

import pytest
from transformers import AutoConfig

from node.model.traits import is_mixture

MIXTURES = ("qwen3_moe", "mixtral", "deepseek_v3", "gpt_oss", "llama4", "dbrx", "ernie4_5_moe")


@pytest.mark.parametrize("kind", [*MIXTURES, "llama", "qwen3_5_text", "gemma3"])
def test_a_mixture_is_known_by_its_config(kind):
    settings = json.loads(AutoConfig.for_model(kind).to_json_string())
    assert is_mixture(settings) == (kind in MIXTURES)


def test_a_family_of_mixtures_may_have_dense_members():
    assert not is_mixture({"num_experts": 1, "num_experts_per_tok": 2, "n_routed_experts": None})
