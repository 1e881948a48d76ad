import pytest

from node.engines.choice import EngineChoice, choose_engine
from node.errors import UserError
from node.protocol.peer import Hardware

CPU, GPU = Hardware(2, 1), Hardware(2, 1, "H100", 1)


def test_vllm_is_the_default_only_where_it_is_installed_and_has_a_gpu():
    assert choose_engine("auto", 4, GPU, "0.32.1") == EngineChoice("vllm", 4)
    assert choose_engine("auto", 1, GPU, None).name == "torch"
    assert choose_engine("auto", 1, CPU, "0.32.1").name == "torch"


@pytest.mark.parametrize(
    ("wanted", "ranks", "version", "message"),
    [
        ("auto", 1, "0.31.0", r"vLLM 0.31.0 is not supported; install vllm==0.32"),
        ("vllm", 1, None, "needs the 'vllm' extra"),
        ("torch", 2, None, "--tensor-parallel needs the vLLM engine"),
    ],
)
def test_an_impossible_choice_says_what_to_do(wanted, ranks, version, message):
    with pytest.raises(UserError, match=message):
        choose_engine(wanted, ranks, GPU, version)
