"""Today's daemons in one run with those of the first release, as real processes."""

import json
import subprocess
import sys

import pytest

from node.engines.model import build_model
from node.runtime.documents.model_files import has_adapter
from tests.support.folders import save_model
from tests.support.runs import ENDLESS, EVALUATED, drain
from tests.support.waiting import wait_for
from trainer.learner.starting_model import StartingModel

pytestmark = [pytest.mark.slow, pytest.mark.crowded]

WITHOUT_FP16 = (
    sys.executable,
    "-c",
    "import runpy, sys; from node.protocol import features as f; "
    "f.FEATURES = tuple(set(f.FEATURES) - {f.FP16}); "
    "runpy.run_path(sys.argv.pop(1), run_name='__main__')",
)


def configure(commands, steps=100_000, more=""):
    (commands.folder / "run.toml").write_text(EVALUATED.replace("100000", str(steps)) + more)


def start_trainer(commands, joining, *options, **how):
    return commands.start("trainer", "trainer", "start", "run.toml", *joining, *options, **how)


def start_node(commands, name, role, joining, *options, **how):
    arguments = ("start", "--name", name, "--role", role, *joining, *options)
    return commands.start(name, "node", *arguments, **how)


def members_at_the_end(commands, trainer, *nodes, lines=None):
    """By name, once the run has finished with nobody slashed and every daemon has left it well."""
    *_, ending = map(json.loads, lines or trainer.stdout)
    assert [each.wait(90) for each in (trainer, *nodes)] == [0] * (1 + len(nodes))
    assert [each for each in commands.folder.glob("*.log") if "Traceback" in each.read_text()] == []
    assert [each for each in ending["nodes"] if each["slashed"]] == []
    return {each["name"]: each for each in ending["nodes"]}


def stop_once_each_has_worked(commands, names, groups=8):
    def have_worked():
        members = commands.json("trainer", "nodes", "--home", "trainer")
        return {each["name"] for each in members if each["accepted"] > groups} >= set(names)

    wait_for(have_worked, 200, pause=1)
    commands.json("trainer", "stop", "--home", "trainer")


@pytest.mark.parametrize("owner", ["today's", "released"])
def test_workers_and_validators_of_both_releases_share_a_run(commands, released, owner):
    """The other release has the bootstrap, and the only certified validator."""
    ours, theirs = (commands, released) if owner == "today's" else (released, commands)
    joining = theirs.bootstrap()
    validator, its = start_node(theirs, "validator", "validator", joining)
    pool = f'validators = ["{its["key"]}"], own_validator = false, start_with = 3'
    configure(ours, more=f"pool = {{ {pool} }}")
    trainer, _ = start_trainer(ours, joining)
    old, _ = start_node(released, "old", "auto", joining)
    new, _ = start_node(commands, "new", "auto", joining)
    lines = drain(trainer)
    stop_once_each_has_worked(ours, ["old", "new", "validator"])
    wait_for(lambda: '"finished"' in "".join(lines[-1:]))

    members = members_at_the_end(ours, trainer, old, new, validator, lines=lines)
    assert min(members[name]["trained_on"] for name in ("old", "new")) > 0
    ledger = released.json("node", "ledger", "--home", "new")
    assert ledger == commands.json("node", "ledger", "--home", "old")
    assert {each["name"]: each["credit"] for each in ledger} == {
        name: member["credit"] for name, member in members.items()
    }


@pytest.mark.parametrize("owner", ["today's", "released"])
def test_graders_of_two_versions_share_a_math_run_and_nobody_is_slashed(commands, released, owner):
    """The tiny model writes two characters. Only version 1 takes 0 for 0.0000001.

    Only version 2 takes 1 for 1 (pears), or 10 for 1e1. Both releases have a certified validator.
    """
    ours, theirs = (commands, released) if owner == "today's" else (released, commands)
    golds = ["0.0000001", "1 (pears)", "2 (pears)", "1e1", "3", "4"] * 4
    rows = (json.dumps({"question": f"{n % 5}{n // 5}=", "answer": g}) for n, g in enumerate(golds))
    (commands.folder / "tasks.jsonl").write_text("\n".join(rows))
    joining = ours.bootstrap()
    validator, its = start_node(theirs, "validator", "validator", joining)
    config = ENDLESS.replace('source = "tiny"', 'source = "tasks.jsonl"')
    pool = f'pool = {{ validators = ["{its["key"]}"], start_with = 4 }}'
    (commands.folder / "run.toml").write_text(config.replace("tokens = 1", "tokens = 2") + pool)
    trainer, _ = start_trainer(ours, joining)
    old, _ = start_node(released, "old", "inference", joining)
    new, _ = start_node(commands, "new", "inference", joining)
    lines = drain(trainer)
    stop_once_each_has_worked(ours, ["old", "new", "validator"], groups=40)
    wait_for(lambda: '"finished"' in "".join(lines[-1:]))

    members = members_at_the_end(ours, trainer, old, new, validator, lines=lines)
    assert min(members[name]["trained_on"] for name in ("old", "new")) > 0
    is_told = "grader-version: the worker or the validator has older" in commands.log("trainer")
    assert is_told == (owner == "today's")


@pytest.mark.parametrize("relay", ["today's", "released"])
def test_a_relay_of_one_release_carries_all_between_the_others_parts(commands, released, relay):
    between, ends = (commands, released) if relay == "today's" else (released, commands)
    configure(ends, steps=6)
    joining = ends.bootstrap()
    trainer, ready = start_trainer(ends, joining, "--outbound-only")
    start_node(between, "relay", "relay", joining, "--run", ready["run"])
    worker, _ = start_node(ends, "worker", "inference", joining, "--outbound-only")
    assert members_at_the_end(ends, trainer, worker)["worker"]["trained_on"] == 6 * 4


def test_the_homes_of_a_released_trainer_and_node_are_resumed(commands, released):
    configure(released)
    joining = released.bootstrap()
    trainer, first = start_trainer(released, joining)
    worker, its = start_node(released, "worker", "auto", joining)
    next(line for line in trainer.stdout if '"event": "step", "step": 3' in line)
    for process in (worker, trainer):
        process.terminate()
    saved = [e["step"] for e in map(json.loads, trainer.stdout) if e["event"] == "saved"][-1]
    assert (worker.wait(), trainer.wait()) == (0, 0)
    assert commands.status("worker")["run"] == first["run"]

    configure(commands, steps=saved + 3)
    trainer, second = start_trainer(commands, ())
    assert (second["run"], second["step"]) == (first["run"], saved)
    worker, again = start_node(commands, "worker", "auto", ())
    member = members_at_the_end(commands, trainer, worker)["worker"]
    assert member["key"] == again["key"] == its["key"]
    assert member["trained_on"] == 4 * (saved + 3)


def test_a_run_that_requires_features_tells_older_nodes_to_upgrade(commands, released):
    """A released bootstrap carries a run with a new architecture, precision, grading and policy."""
    save_model("olmo2", model := commands.folder / "model", vocab_size=9)
    tokenizer = StartingModel("tiny").tokenizer
    tokenizer.add_tokens("</think>", special_tokens=True)
    tokenizer.save_pretrained(model)
    config = ENDLESS.replace("100000", "3").replace('model = "tiny"', 'model = "model"')
    (commands.folder / "run.toml").write_text(f'{config}precision = "fp16"\nlora.rank = 2')
    joining = released.bootstrap()
    trainer, ready = start_trainer(commands, joining)
    commands.json("node", "fetch", ready["run"], "--home", "fetcher", "--out", "policy", *joining)
    assert has_adapter(commands.folder / "policy")
    build_model(commands.folder / "policy", "fp16")
    old, _ = start_node(released, "old", "auto", joining)
    advice = "this run requires {}, which this node lacks; upgrade intellect-node".format
    lacking = "architectures, fp16, lora, visible-tokens"
    waiting = f"waiting to be admitted: upgrade: {advice(lacking)}"
    wait_for(lambda: released.status("old").get("activity") == waiting, pause=0.5)
    arguments = ("node", "start", "--home", "lacking", *joining)
    assert commands.spawn("lacking", *arguments, before=WITHOUT_FP16).wait(90) == 2
    assert advice("fp16") in commands.log("lacking")

    new, _ = start_node(commands, "new", "auto", joining)
    members = members_at_the_end(commands, trainer, new)
    assert (set(members), members["new"]["trained_on"]) == ({"new", "own-validator"}, 3 * 4)
    assert old.poll() is None


def test_a_run_that_uses_nothing_new_has_the_id_that_the_release_gives_it(commands, released):
    configure(commands)
    _, ready = start_trainer(commands, commands.bootstrap())
    script = (
        "import sys; from pathlib import Path; from node.home import read_json, _KeyFile\n"
        "from node.protocol.envelope import Key; from trainer.results import find_results\n"
        "home = Path(sys.argv[1]); key = Key(read_json(home / 'key.json', _KeyFile).seed)\n"
        "print(key.sign(find_results(home, None).run.body).digest, end='')"
    )
    line = [*released.python, "-c", script, commands.folder / "trainer"]
    assert subprocess.check_output(line, text=True) == ready["run"]
