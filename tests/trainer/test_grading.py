"""An owner's own rewards in live runs."""

import json
import shutil

import pytest

import intellect_node
from tests.support.runs import EVALUATED, drain
from tests.support.waiting import wait_for
from trainer.state.kept import best_in

pytestmark = pytest.mark.slow

PRIVATE = """
import asyncio, random
def first(completions, secret, log_metric, **_):
    log_metric("length", len(secret[0]))
    return [BONUS + (text == "1") for text in completions]
async def noisy(prompts, **_):
    await asyncio.sleep(0.01)
    if prompts[0].endswith("00="):
        raise KeyError("no judge")
    return [random.random() for _ in prompts]
"""
SHARED = "import helper\ndef mine(completions, **_): return [*map(helper.score, completions)]"


def configure(commands, tasks):
    prompts = (f"{a}{b}{c}=" for a in range(1, 5) for b in range(4, -1, -1) for c in range(5))
    rows = (json.dumps({"prompt": prompt, "secret": "hidden-answer"}) for prompt in prompts)
    (commands.folder / "tasks.jsonl").write_text("\n".join(rows))
    keys = f'source = "tasks.jsonl", chat = false, {tasks}'
    (commands.folder / "run.toml").write_text(EVALUATED.replace('source = "tiny"', keys))


def events(lines, kind):
    return [each for each in map(json.loads, [*lines]) if each["event"] == kind]


def members(commands):
    return {each["name"]: each for each in commands.json("trainer", "nodes", "--home", "trainer")}


def test_an_owner_edits_its_reward_and_keeps_the_run_and_its_workers(commands):
    joining, plugins = commands.bootstrap(), ("--plugin=mine.py:first", "--plugin=mine.py:noisy")

    def start(bonus, weight):
        (commands.folder / "mine.py").write_text(PRIVATE.replace("BONUS", str(bonus)))
        configure(commands, f"rewards = {{ first = 1, noisy = {weight} }}")
        trainer, ready = commands.start(
            "trainer", "trainer", "start", "run.toml", *joining, *plugins
        )
        return trainer, ready["run"], drain(trainer)

    trainer, run, lines = start(bonus=0, weight=0.1)
    worker, _ = commands.start("worker", "node", "start", "--name", "worker", *joining)
    wait_for(lambda: len(events(lines, "step")) > 3 and "no judge" in commands.log("trainer"), 200)
    assert "KeyError: 'no judge' (" in commands.log("trainer")
    assert "mine.py, line 9, in noisy), on " in commands.log("trainer")
    before, earned = events(lines, "step")[-1], members(commands)["worker"]["credit"]
    trainer.terminate()
    assert trainer.wait(60) == 0

    trainer, again, lines = start(bonus=10, weight=0.2)
    wait_for(lambda: len(events(lines, "step")) > 12 and events(lines, "evaluation"), 200)
    after, (edit,) = events(lines, "step"), events(lines, "reward")
    assert (again, edit["edits"], edit["functions"]["noisy"]["weight"]) == (run, 1, 0.2)
    assert (before["reward_edits"], before["logged/length"]) == (0, len("hidden-answer"))
    assert before["rewards/first"] <= 1
    # Also the groups that were waiting for a batch have the new reward.
    assert all(each["rewards/first"] >= 10 and each["reward_edits"] == 1 for each in after)
    assert after[-1]["reward"] == pytest.approx(
        after[-1]["rewards/first"] + 0.2 * after[-1]["rewards/noisy"]
    )
    assert 10 <= events(lines, "evaluation")[0]["accuracy"] < 11.2
    member = members(commands)["worker"]
    assert (worker.poll(), member["slashed"], member["credit"] > earned) == (None, None, True)
    served = [
        *commands.folder.glob("worker/runs/*/blobs/*"),
        *commands.folder.glob("trainer/runs/*/blobs/*"),
    ]
    assert any(b"prompt" in path.read_bytes() for path in served)
    assert not any(b"hidden-answer" in path.read_bytes() for path in served)


def test_a_step_whose_held_out_tasks_have_no_score_is_not_the_best(tmp_path):
    """Held-out tasks are graded one completion at a time."""

    def negative(completions, number, trainer_state):
        if len(completions) > 1:
            return [None, *range(1, len(completions))]
        scores = {0: -1 - number[0] % 2, 1: float("nan"), 2: None if number[0] % 2 else -1}
        return [scores[trainer_state.global_step]]

    config = {"model": "tiny", "steps": 2, "evaluate_every": 1, "tasks": {"held_out": 8}}
    config |= {"sampling": {"group_size": 4, "max_tokens": 1}, "training": {"groups_per_step": 2}}
    rows = [{"prompt": f"{n // 25}{n // 5 % 5}{n % 5}=", "number": n} for n in range(50)]
    result = intellect_node.train(config, [negative], home=tmp_path, tasks=rows, quiet=True)
    first, last = events((result.folder / "metrics.jsonl").read_text().splitlines(), "evaluation")
    assert (first["unscored"], last["step"], last["accuracy"]) == (0, 2, -1)
    assert first["accuracy"] == -1 - last["unscored"] / 8 < -1
    assert best_in(result.folder / "checkpoints").step == 0
    assert {(each["reward"], each["unscored"]) for each in result.history} == {(2, 0.25)}


def test_a_stale_helper_declines_and_a_hidden_difference_is_never_fraud(commands):
    """One node's helper reads a setting that shows in none of the owner's cases."""
    configure(commands, 'graded_by = "worker", reward = "mine"')
    helper = "import os\ndef score(text): return (text == '1') + (text == os.environ.get('ODD'))"
    (own := commands.folder / "own").mkdir()
    (own / "mine.py").write_text(SHARED)
    (own / "helper.py").write_text(helper)
    (shutil.copytree(own, commands.folder / "old") / "helper.py").write_text("score = len")
    joining, plugin = commands.bootstrap(), "--plugin=own/mine.py:mine"
    drain(commands.start("trainer", "trainer", "start", "run.toml", *joining, plugin)[0])
    stale, _ = commands.start("stale", "node", "start", *joining, "--plugin=old/mine.py:mine")
    commands.start("odd", "node", "start", "--name=odd", *joining, plugin, before=("env", "ODD=2"))

    assert stale.wait(120) == 2
    assert "declining the work" in commands.log("stale")
    assert "old/helper.py is not the owner's copy" in commands.log("stale")
    wait_for(lambda: members(commands).get("odd", {}).get("rejected", 0) > 30, 200, pause=1)
    wait_for(lambda: "dropped a group for step" in commands.log("odd"))
    assert "dropped a group of odd: users-code: mine@" in commands.log("trainer")
    assert members(commands)["odd"]["trained_on"] > 0
    assert not any(each["slashed"] for each in members(commands).values())
