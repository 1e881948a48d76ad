"""An owner's day. The trainer is its friend's only bootstrap, and the friend types one line."""

import json
import shlex
import signal
import tomllib

import pyarrow.parquet as pq
import pytest

from tests.support.commands import LOOPBACK
from tests.support.talker import rows_in
from tests.support.waiting import wait_for
from tests.support.weights import read_files

pytestmark = pytest.mark.slow

CONFIG = """
model = "tiny"
steps = {steps}
evaluate_every = 4
tasks = {{ source = "rows.jsonl", reward = "mine", graded_by = "owner", held_out = 20 }}
sampling = {{ group_size = 8, max_tokens = 1 }}
training = {{ groups_per_step = 8, learning_rate = 1e-3, warmup_steps = 0 }}
keep = {{ every = 3 }}
"""
REWARD = "def mine(completions, first): return [{} * (c == f) for c, f in zip(completions, first)]"


def but_the_card(folder):
    """The files of a result, which has a model card besides those of its checkpoint."""
    files = read_files(folder)
    assert b"It was trained by GRPO" in files.pop("README.md")
    return files


class Owner:
    def __init__(self, commands):
        self.commands, self.folder = commands, commands.folder

    def write_tasks(self, ending):
        digits = [f"{a}{b}{c}" for a in range(5) for b in range(5) for c in range(5)]
        rows_in(self.folder, *({"prompt": each + ending, "first": each[0]} for each in digits))

    def start(self, steps, worth, *options):
        (self.folder / "run.toml").write_text(CONFIG.format(steps=steps))
        (self.folder / "mine.py").write_text(REWARD.format(worth))
        arguments = ("start", "run.toml", "--plugin", "mine.py:mine", *options)
        self.process, ready = self.commands.start("owner", "trainer", *arguments)
        return ready

    def until(self, kind, step=0):
        events = map(json.loads, self.process.stdout)
        return next(e for e in events if e["event"] == kind and e.get("step", step) >= step)

    def interrupt(self):
        self.process.send_signal(signal.SIGINT)
        saved = [e for e in map(json.loads, self.process.stdout) if e["event"] == "saved"]
        assert self.process.wait() == 0
        return saved[-1]["step"] if saved else None

    def ask(self, *arguments):
        return self.commands.json("trainer", *arguments, "--home", "owner")


@pytest.mark.timeout(600)
def test_an_owners_day_with_a_friend_who_types_one_line(commands):
    owner, folder = Owner(commands), commands.folder
    owner.write_tasks("=")
    first = owner.start(1000, 1)
    _, *line = shlex.split(first["join"])
    friend, _ = commands.start("friend", "node", *line, "--keep", "models", listen=LOOPBACK)
    owner.until("evaluation", 8)
    owner.interrupt()

    edited = owner.start(1000, 2)
    assert (edited["run"], edited["join"]) == (first["run"], first["join"])
    assert owner.until("step", edited["step"] + 2)["reward_edits"] == 1
    owner.until("evaluation", edited["step"] + 4)
    owner.interrupt()

    owner.write_tasks("==")
    second = owner.start(1000, 2)
    said = f"a new run begins, {second['run'][:8]}, in the place of {first['run'][:8]}; "
    assert f"{said}this has changed: the tasks" in commands.log("owner")
    owner.until("step", 1)
    owner.interrupt()
    assert f"its owner has gone on to run {second['run']}" in commands.log("friend")

    third = owner.start(6, 2, "--continue-from", first["run"][:6])
    ending = owner.until("finished")
    assert owner.process.wait() == 0
    (node,) = [each for each in ending["nodes"] if "inference" in each["roles"]]
    assert (node["trained_on"], node["slashed"]) == (48, None)
    runs = owner.ask("runs")
    assert [each["run"] for each in runs] == [each["run"] for each in (third, second, first)]
    assert [(r["state"], r["continues"]) for r in runs[:2]] == [
        ("finished", first["run"]),
        ("stopped", None),
    ]
    results, began = (folder / "owner" / "results" / each["run"][:8] for each in (first, third))
    owner.ask("export", "--run", first["run"][:6], "--out", "last")
    assert but_the_card(folder / "last") == read_files(began / "start")
    assert tomllib.loads((results / "config.toml").read_text())["training"]["async_level"] == 2
    assert "torch" in json.loads((results / "versions.json").read_text())

    owner.ask("rollouts", "--run", first["run"][:6], "--out", "all.parquet")
    rows = pq.read_table(folder / "all.parquet").to_pylist()
    early = owner.ask("rollouts", "--run", first["run"][:6], "--step", 2, "--trained")
    assert len(early) == sum(each["step"] == 2 and each["trained"] for each in rows) == 64
    assert all(e["reward"] == (e["completion"] == e["prompt"][0]) for e in early)
    assert {each["key"] for each in early} == {node["key"]}
    assert not all(each["trained"] for each in rows)

    events = [*map(json.loads, (results / "metrics.jsonl").read_text().splitlines())]
    since_edit = events[max(n for n, each in enumerate(events) if each["event"] == "reward") :]
    best = max((e["accuracy"], e["step"]) for e in since_edit if e["event"] == "evaluation")
    assert (
        owner.ask("export", "--run", first["run"][:6], "--best", "--out", "best")[0]["step"]
        == best[1]
    )
    owner.ask("export", "--step", 3, "--out", "third")
    assert but_the_card(folder / "third") == read_files(began / "checkpoints" / "step-3")
    message = commands.mistake("trainer", "export", "--step", 5, "--out", "x", "--home", "owner")
    assert "has not kept step 5" in message

    wait_for(lambda: "waiting for a run of the owner" in commands.status("friend")["activity"])
    assert friend.poll() is None
    assert read_files(folder / "models" / third["run"][:8]) == but_the_card(began / "model")
    assert commands.status("friend")["contributed"]["credit"] > node["credit"]


def test_a_run_that_only_generates_makes_a_verified_data_set(commands):
    text = """
        model = "tiny"
        steps = {}
        generate_only = true
        tasks = {{ source = "tiny", held_out = 0 }}
        sampling = {{ group_size = 4 }}
        training = {{ groups_per_step = 3 }}
    """
    for steps in (7, 9):
        (commands.folder / "run.toml").write_text(text.format(steps))
        start = ("start", "run.toml", "--local", 1, "--listen", LOOPBACK, "--home", "owner")
        assert commands.json("trainer", *start)[-1]["steps"] == steps
    rows = Owner(commands).ask("rollouts")
    assert {(each["verified"], each["trained"], each["policy"]) for each in rows} == {(1, 0, 0)}
    assert {each["step"] for each in rows} == {*range(1, 10)}
    assert len({(each["group"], each["sample"]) for each in rows}) == len(rows) >= 9 * 3 * 4
    assert not [*commands.folder.glob("owner/results/*/state-*")]
