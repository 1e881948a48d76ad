"""One run through SIGTERM, a resume, and `export`, with length rewards and W&B."""

import json
import signal

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from trainer.metrics.events import read_events

CONFIG = """
model = "tiny"
steps = {steps}
tasks.source = "tiny"
sampling = {{ group_size = 8, max_tokens = 3 }}
length = {{ targets = [1, 2], alpha = 0.1, sentence = "{{target}}" }}
training = {{ groups_per_step = 4, learning_rate = 1e-3, save_every = 0 }}
metrics.wandb = "{wandb}"
pool.public = true
"""


@pytest.mark.slow
def test_sigterm_saves_and_the_same_command_carries_on(commands):
    config, joining = commands.folder / "run.toml", commands.bootstrap()
    config.write_text(CONFIG.format(steps=100_000, wandb="off"))
    node, _ = commands.start("node", "node", "start", *joining)
    trainer, first = commands.start("trainer", "trainer", "start", config, *joining)
    next(line for line in trainer.stdout if '"event": "step", "step": 3' in line)
    trainer.send_signal(signal.SIGTERM)
    (saved,) = [
        event["step"] for event in map(json.loads, trainer.stdout) if event["event"] == "saved"
    ]
    assert trainer.wait() == 0
    assert saved >= 3
    (folder,) = commands.folder.glob("trainer/results/*")
    events = read_events(folder / "metrics.jsonl")
    recorded = [each["step"] for each in events if each["event"] in ("step", "saved")]
    assert recorded == [*range(1, saved + 1), saved]
    ledger = commands.json("trainer", "ledger", "--home", "trainer")
    assert sum(each["accepted"] for each in ledger) >= 4 * saved

    config.write_text(CONFIG.format(steps=saved + 3, wandb="offline"))
    trainer, second = commands.start("trainer", "trainer", "start", config, *joining)
    assert (second["run"], second["step"]) == (first["run"], saved)
    *events, ending = map(json.loads, trainer.stdout)
    steps = [event for event in events if event["event"] == "step"]
    assert [(each["step"] - saved, each["epoch"]) for each in steps] == [(1, 0), (2, 0), (3, 0)]
    assert all(0 < each["length_penalty"] <= 0.2 and each["kl"] > 0 for each in steps)
    assert sum(each["trained_on"] for each in ending["nodes"]) == 4 * (saved + 3)
    assert (trainer.wait(), node.wait(60)) == (0, 0)
    (log,) = commands.folder.glob("trainer/results/*/wandb/offline-run-*/*.wandb")
    assert b"length_penalty" in log.read_bytes()

    assert commands.run("trainer", "export", "--home", "trainer", "--out", "out").returncode == 0
    exported, published = map(
        AutoModelForCausalLM.from_pretrained, (commands.folder / "out", ending["model"])
    )
    assert all(map(torch.equal, exported.parameters(), published.parameters()))
    assert AutoTokenizer.from_pretrained(commands.folder / "out")("12")["input_ids"] == [1, 2]
    assert "exists already" in commands.mistake(
        "trainer", "export", "--home", "trainer", "--out", "out"
    )
