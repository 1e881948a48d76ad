import pytest

from node.engines.choice import EngineChoice
from node.engines.vllm.launch import memory_on_cpu, memory_on_gpus, uses_vllm
from node.engines.vllm.logits import DRAW_MEMORY
from node.errors import UserError
from node.protocol.fields import GiB
from node.runtime.hardware import Card
from tests.support.models import random_model

IDLE = Card("0", "H100", 80 * GiB, 80 * GiB)
SHARED = Card("1", "H100", 80 * GiB, 40 * GiB)
DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}


@pytest.mark.parametrize(
    ("cards", "asked", "share"),
    [
        ([IDLE], {}, 0.9),
        ([IDLE, SHARED], {}, 0.45),
        ([SHARED], {"gpu_share": 0.5}, 0.5),
        ([IDLE], {"max_memory": 20 * GiB}, 0.25),
        ([SHARED], {"max_memory": 70 * GiB}, 0.45),
    ],
)
def test_vllm_takes_what_is_free_and_allowed(cards, asked, share):
    found = memory_on_gpus(EngineChoice("vllm", **asked), cards)
    assert found == {"gpu_memory_utilization": pytest.approx(share - DRAW_MEMORY / (80 * GiB))}


def test_memory_that_is_not_there_is_refused():
    with pytest.raises(UserError, match="asks for 60% of H100, and 50% is free"):
        memory_on_gpus(EngineChoice("vllm", gpu_share=0.6), [IDLE, SHARED])
    limited = EngineChoice("vllm", max_memory=4 * GiB)
    assert memory_on_cpu(limited, 2 * GiB) == {"kv_cache_memory_bytes": GiB}
    with pytest.raises(UserError, match="which --max-memory does not allow"):
        memory_on_cpu(limited, 3 * GiB)


@pytest.mark.parametrize(
    ("architecture", "settings", "precision", "cause"),
    [("gemma2", {}, "fp16", "refuses gemma2 in fp16"), ("llama", DYNAMIC, "bf16", "dynamic RoPE")],
)
def test_a_model_that_vllm_cannot_run_goes_to_torch_or_is_refused(
    tmp_path, caplog, architecture, settings, precision, cause
):
    random_model(architecture, tmp_path, **settings)
    assert not uses_vllm(tmp_path, precision, EngineChoice("vllm", falls_back=True))
    assert cause in caplog.text
    with pytest.raises(UserError, match=f"{cause}.*pass --engine torch"):
        uses_vllm(tmp_path, precision, EngineChoice("vllm"))


def test_an_untested_architecture_goes_to_torch_unless_vllm_is_asked_for(tmp_path, caplog):
    random_model("cohere", tmp_path)
    assert not uses_vllm(tmp_path, "bf16", EngineChoice("vllm", falls_back=True))
    assert "cohere has not been tested with vLLM" in caplog.text
    assert uses_vllm(tmp_path, "bf16", EngineChoice("vllm"))
