import tomllib

import pytest
import torch

from node.model.memory.devices import Devices
from node.model.precision import choose_precision
from node.protocol.peer import Hardware
from tests.support.outlines import outline
from trainer.cli import template
from trainer.config_loading import load_config


@pytest.mark.parametrize(
    ("gpu", "model", "kind", "precision"),
    [
        ("", "Qwen/Qwen3-4B", None, "fp32"),
        ("H100", "tiny", None, "fp32"),
        ("H100", "Qwen/Qwen3-4B", None, "fp16"),
        ("H100", "google/Gemma-3-4b-it", None, "bf16"),
        ("H100", "mine", "gemma3_text", "bf16"),
        ("H100", "better-than-gemma", "llama", "fp16"),
    ],
)
def test_init_chooses_the_tightest_precision(tmp_path, monkeypatch, gpu, model, kind, precision):
    monkeypatch.setattr("node.runtime.hardware.detect_hardware", lambda: Hardware(1, 1, gpu))
    if kind:
        (model := tmp_path / model).mkdir()
        (model / "config.json").write_text(f'{{"model_type": "{kind}"}}')
    config = tomllib.loads(template.render_config("run", str(model), "lookup"))
    assert config["precision"] == precision
    monkeypatch.setattr("node.runtime.hardware.used_device", lambda: "cpu")
    assert choose_precision("auto", model) == "fp32"


@pytest.fixture
def on_card(tmp_path, monkeypatch, capsys):
    """Gives the config that `init` writes for a model on a card of this size, and what it says."""
    monkeypatch.setattr("node.runtime.hardware.detect_hardware", lambda: Hardware(1, 1, "a card"))
    (tmp_path / "tasks.jsonl").touch()

    def init(model, gigabytes):
        card = Devices(torch.device("cuda"), int(gigabytes * 10**9))
        monkeypatch.setattr(Devices, "like", lambda _: card)
        folder = outline(model, tmp_path)
        template.init(tmp_path / "run.toml", str(folder), str(tmp_path / "tasks.jsonl"))
        return load_config(tmp_path / "run.toml"), capsys.readouterr().out

    return init


@pytest.mark.parametrize(
    ("gigabytes", "rank", "quantization", "tokens", "said"),
    [
        (500, None, None, 1024, "It trains the whole model, with 8 groups of 8 answers"),
        (24, 16, None, 1024, "It trains LoRA of rank 16, with"),
        (12.6, 16, "int4", 1024, "on a 4-bit base"),
        (11.8, 16, "int4", 512, "answers of up to 512 tokens"),
    ],
)
def test_init_chooses_the_first_way_that_fits(
    on_card, caplog, gigabytes, rank, quantization, tokens, said
):
    config, output = on_card("Qwen/Qwen3-8B", gigabytes)
    assert (config.lora and config.lora.rank, config.quantization) == (rank, quantization)
    assert config.sampling.max_tokens == tokens
    assert config.training.learning_rate == (2e-5 if rank else 2e-6)
    assert said in output
    assert not caplog.text


@pytest.mark.parametrize(
    ("gigabytes", "advice"),
    [(9, "that fits is Qwen/Qwen3-4B: LoRA of rank 16 on a 4-bit base"), (1, "not even a model")],
)
def test_where_nothing_fits_init_names_the_largest_model_that_would(
    on_card, caplog, gigabytes, advice
):
    on_card("Qwen/Qwen3-8B", gigabytes)
    assert "does not fit a GPU that has" in caplog.text
    assert advice in caplog.text
