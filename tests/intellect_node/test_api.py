"""The Python interface, called as a notebook would."""

import asyncio
import json
import os
import select
import signal
import socket
import subprocess
from functools import partial

import psutil
import pytest

import intellect_node
from intellect_node._api import _surviving
from node.runtime.home import Home, remembered_bootstraps
from tests.support.commands import LOOPBACK
from tests.support.weights import read_files

CONFIG = {
    "model": "tiny",
    "steps": 4,
    "sampling": {"group_size": 8, "max_tokens": 1},
    "training": {"groups_per_step": 2, "learning_rate": 1e-3, "async_level": 0},
}
ROWS = [{"prompt": f"{n:04}=", "digit": n % 5} for n in range(5)]


@pytest.mark.slow
async def test_ctrl_c_saves_and_the_same_call_goes_on_with_the_callers_functions(tmp_path, capsys):
    from datasets import Dataset

    seen = []
    before = set(psutil.Process().children(recursive=True))

    def exact(completions, digit, trainer_state, log_metric):
        if trainer_state.global_step == 2 and 2 not in seen:
            seen.append(2)
            signal.default_int_handler(signal.SIGINT, None)
        log_metric("pid", os.getpid())
        return [float(text == str(each)) for text, each in zip(completions, digit, strict=True)]

    async def slow(completions, scale):
        await asyncio.sleep(0)
        return [scale * len(text) for text in completions]

    rewards = {exact: 2, partial(slow, scale=0.5): 1, (lambda prompts: [None] * len(prompts)): 1}
    config = CONFIG | {"tasks": {"source": Dataset.from_list(ROWS), "held_out": 0}}
    with pytest.raises(KeyboardInterrupt):
        intellect_node.train(config, rewards, home=tmp_path)
    assert set(psutil.Process().children(recursive=True)) <= before
    (folder,) = tmp_path.glob("results/*")
    assert (folder / "state-2").exists()
    assert "left out" not in capsys.readouterr().err

    result = intellect_node.train(
        config | {"tasks": {"held_out": 0}}, rewards, 1, tmp_path, tasks=ROWS
    )
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    assert result.history == [each for each in lines if each["event"] == "step"]
    assert ([each["step"] for each in result.history], result.folder) == ([1, 2, 3, 4], folder)
    last = result.history[-1]
    assert last["reward"] == pytest.approx(2 * last["rewards/exact"] + last["rewards/slow"])
    assert (last["logged/pid"], last["reward_edits"]) == (os.getpid(), 0)

    lengths = [lambda completions: [3.0] * len(completions)]
    scores = intellect_node.evaluate(result.model, ["12=", "3="], lengths, samples=2, max_tokens=1)
    assert (scores["count"], scores["mean_reward"]) == (2, 3)


@pytest.mark.slow
def test_a_sweep_gives_a_model_for_each_setting_and_dials_nobody(tmp_path, capfd):
    def train(rate, reward=lambda completions: [float(each == "1") for each in completions]):
        training = CONFIG["training"] | {"learning_rate": rate, "max_filtered_groups": 30}
        config = CONFIG | {"steps": 1, "tasks": ROWS, "training": training}
        return intellect_node.train(config, [reward], home=tmp_path)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        peer = "12D3KooWDpJ7As7BWAwRMfu1VU2WCqNjvq387JEYKDBj4kx6nXTN"
        remembered = [f"/ip4/127.0.0.1/tcp/{listener.getsockname()[1]}/p2p/{peer}"]
        with Home(tmp_path) as home:
            home.remember_peers(home.bootstraps(remembered))
        slow = train(1e-3)
        fast = train(1e-2)
        assert not select.select([listener], [], [], 0)[0]
    assert remembered_bootstraps(tmp_path) == remembered
    assert "this has changed: training.learning_rate (0.001 -> 0.01)" in capfd.readouterr().err
    assert slow.run != fast.run
    assert read_files(slow.model) != read_files(fast.model)
    assert train(1e-3) == slow

    with pytest.raises(intellect_node.Error, match="had signal"):
        train(1e-3, lambda completions: [0.0] * len(completions))


def test_what_a_reward_raises_is_raised_in_the_caller(tmp_path):
    with pytest.raises(ZeroDivisionError):
        intellect_node.train(CONFIG | {"tasks": ROWS}, [lambda: 1 / 0], home=tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"step": 1}, "unknown key 'step'; did you mean 'steps'"),
        ({"seed": object()}, "no config file could hold"),
        ({"tasks": [{"prompt": {1}}]}, "task 1 is not text or a dict of plain values"),
    ],
)
def test_a_mistake_is_an_exception(tmp_path, changes, message):
    with pytest.raises(intellect_node.Error, match=message):
        intellect_node.train(CONFIG | {"tasks": ROWS} | changes, home=tmp_path)


def test_an_error_is_raised_and_not_printed_too(tmp_path, capfd):
    with pytest.raises(intellect_node.Error, match=r"\Abad run id 'nothing'; expected 64 hex"):
        intellect_node.fetch("nothing", tmp_path / "out", home=tmp_path / "home")
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
def test_fetch_of_a_private_run_takes_a_ticket_that_no_process_shows(commands, monkeypatch):
    (commands.folder / "run.toml").write_text('model = "tiny"\nsteps = 1\ntasks.source = "tiny"')
    _, ready = commands.start("owner", "trainer", "start", "run.toml")
    lines = []
    popen = subprocess.Popen

    def noting(line, **options):
        lines.append(line)
        return popen(line, **options)

    monkeypatch.setattr(subprocess, "Popen", noting)
    where = {"ticket": ready["ticket"], "home": commands.folder / "home"}
    out = intellect_node.fetch(ready["run"], commands.folder / "out", **where)
    assert (out / "model.safetensors").exists()
    assert [ready["ticket"] in " ".join(each) for each in lines] == [False]


def test_fetch_brings_a_checkpoint_that_transformers_wrote(commands, tiny, monkeypatch):
    from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    models = commands.folder / "models"
    rows = [{"input_ids": [1, 2], "labels": [1, 2]}] * 2
    options = TrainingArguments(models, max_steps=2, save_steps=1, use_cpu=True, report_to=[])
    Trainer(AutoModelForCausalLM.from_pretrained(tiny.folder), options, train_dataset=rows).train()
    (models / "checkpoint-3").mkdir()  # It is still being written.
    (models / "checkpoint-3" / "model.safetensors").touch()
    _, ready = commands.start("owner", "trainer", "publish", "models", listen=LOOPBACK)
    where = {"bootstrap": ready["address"], "step": 2, "home": commands.folder / "home"}
    fetched = read_files(intellect_node.fetch(ready["run"], commands.folder / "out", **where))
    written = read_files(models / "checkpoint-2")
    assert fetched.items() < written.items()
    assert {"model.safetensors", "config.json"} <= set(fetched)
    assert not {"optimizer.pt", "trainer_state.json", "training_args.bin"} & set(fetched)
    assert intellect_node.fetch(ready["run"][:6], commands.folder / "out", **where).exists()


def test_a_result_has_nothing_of_steps_that_were_abandoned():
    def step(number, life):
        return [{"event": kind, "step": number, "life": life} for kind in ("step", "evaluation")]

    lines = [*step(1, 1), *step(2, 1), *step(3, 1), *step(2, 2), {"event": "finished", "steps": 2}]
    assert _surviving(lines) == [*step(1, 1), *step(2, 2)]
