import tomllib

import pytest
import torch

from node.protocol.peer import Hardware
from tests.support.outlines import outline
from trainer.cli import template
from trainer.config import load_config
from trainer.model.precision import choose_precision
from trainer.run.memory import Devices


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


@pytest.mark.parametrize(
    ("gigabytes", "rank", "warning"),
    [(500, None, ""), (80, 16, ""), (24, 16, "pool.own_validator = false"), (8, None, "takes")],
)
def test_init_proposes_an_adapter_where_only_that_fits(
    tmp_path, monkeypatch, caplog, gigabytes, rank, warning
):
    monkeypatch.setattr("node.runtime.hardware.detect_hardware", lambda: Hardware(1, 1, "a card"))
    monkeypatch.setattr(Devices, "here", lambda: Devices(torch.device("cuda"), gigabytes * 10**9))
    template.init(tmp_path / "run.toml", str(outline("Qwen/Qwen3-8B", tmp_path)))
    config = load_config(tmp_path / "run.toml")
    assert (config.lora and config.lora.rank) == rank
    assert config.training.learning_rate == (3e-4 if rank else 3e-5)
    assert warning in caplog.text if warning else not caplog.text
