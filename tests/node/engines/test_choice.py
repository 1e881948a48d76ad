import pytest

from node.engines.choice import EngineChoice, choose_engine
from node.errors import UserError
from node.protocol.peer import Hardware

CPU = Hardware(2, 1)
GPU = Hardware(2, 1, "H100", 1)


@pytest.fixture(autouse=True)
def toolchain(tmp_path, monkeypatch):
    for name in ("gcc", "Python.h"):
        (tmp_path / name).touch(0o755)
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("sysconfig.get_path", lambda _: tmp_path)


def test_vllm_is_the_default_only_where_it_is_installed_and_has_a_gpu():
    assert choose_engine("auto", 4, GPU, "0.36.1") == EngineChoice("vllm", 4)
    assert choose_engine("auto", 1, GPU, None).name == "torch"
    assert choose_engine("auto", 1, CPU, "0.36.1").name == "torch"


@pytest.mark.parametrize(
    ("wanted", "ranks", "version", "message"),
    [
        ("vllm", 1, "0.31.0", r"vLLM 0.31.0 is not supported; install vllm==0.36"),
        ("auto", 2, "0.36.0+cpu", "built for CPUs; pass --device cpu, or pass --engine torch"),
        ("vllm", 1, None, "needs the 'vllm' extra"),
        ("torch", 2, None, "--tensor-parallel needs the vLLM engine"),
    ],
)
def test_an_impossible_choice_says_what_to_do(wanted, ranks, version, message):
    with pytest.raises(UserError, match=message):
        choose_engine(wanted, ranks, GPU, version)


def test_torch_may_stand_in_only_if_the_user_left_the_choice_open():
    asked = [("auto", 1), ("vllm", 1), ("auto", 2)]
    found = [choose_engine(wanted, ranks, GPU, "0.36.1").falls_back for wanted, ranks in asked]
    assert found == [True, False, False]


@pytest.mark.parametrize(("lacking", "advice"), [("gcc", "gcc"), ("Python.h", "python3-dev")])
def test_what_triton_needs_on_a_gpu_is_asked_for_before_any_download(tmp_path, lacking, advice):
    (tmp_path / lacking).unlink()
    with pytest.raises(UserError, match=f"install {advice}"):
        choose_engine("vllm", 1, GPU, "0.36.1")
    assert choose_engine("auto", 1, GPU, "0.36.1").name == "torch"
    assert choose_engine("vllm", 1, CPU, "0.36.0+cpu").name == "vllm"


@pytest.mark.parametrize("version", ["0.32.0", "0.37.0", "0.36.0+cpu"])
def test_a_vllm_that_cannot_be_used_is_no_error_for_auto(version, caplog):
    assert choose_engine("auto", 1, GPU, version) == EngineChoice()
    assert "generating with torch: " in caplog.text
