import tomllib

import pytest

from node.protocol.peer import Hardware
from trainer.cli import template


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
    monkeypatch.setattr(template, "detect_hardware", lambda: Hardware(1, 1, gpu))
    if kind:
        (model := tmp_path / model).mkdir()
        (model / "config.json").write_text(f'{{"model_type": "{kind}"}}')
    config = tomllib.loads(template.render_config("run", str(model), "lookup"))
    assert config["precision"] == precision
