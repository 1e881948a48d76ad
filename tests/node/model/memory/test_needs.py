import pytest
from msgspec.structs import replace
from transformers import Qwen2Config

from node.model.memory.needs import run_memory
from tests.support.network import RECIPE

# The shapes of QwQ-32B, whose weights take 65.5 GB, and whose cache takes 262 kB a token.
QWQ = Qwen2Config(
    vocab_size=152_064,
    hidden_size=5120,
    intermediate_size=27_648,
    num_hidden_layers=64,
    num_attention_heads=40,
    num_key_value_heads=8,
    tie_word_embeddings=False,
)


@pytest.mark.parametrize(
    ("tokens", "generating", "validating"), [(1000, (67, 72), (3, 6)), (30_000, (82, 90), (9, 14))]
)
def test_a_run_states_what_its_model_and_its_longest_sample_need(
    tmp_path, tokens, generating, validating
):
    QWQ.save_pretrained(tmp_path)
    sampling = replace(RECIPE.sampling, max_tokens=tokens)
    recipe = replace(RECIPE, precision="bf16", sampling=sampling, longest_prompt=2000)
    memory = run_memory(tmp_path, recipe)
    assert generating[0] < memory.gpu.generating / 1e9 < generating[1]
    assert validating[0] < memory.gpu.validating / 1e9 < validating[1]
