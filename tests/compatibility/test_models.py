"""Runs that the first release began, on folders that today's code reads in another way."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from node.rewards.abilities import abilities_from
from node.rewards.sandbox import sandbox_problem
from node.runtime.home import Home
from tests.support.folders import CASES, edit_json, save_model
from tests.support.release import Released
from tests.support.weights import read_files
from trainer.config import load_config
from trainer.learner.rank0 import Rank0
from trainer.state.results import find_results
from trainer.state.resuming import open_run

pytestmark = pytest.mark.slow

CONFIG = """
model = "model"
steps = {steps}
tasks = {{ source = "tasks.jsonl", held_out = 2 }}
sampling = {{ group_size = 2, max_tokens = 6 }}
training = {{ groups_per_step = 2, online_filter = false }}
"""
CORRECTED = ["turn-end", "thinking-ends", "tied-flag", "tokenizer-class"]
ARCHITECTURES = ["gpt2", "llama", "mistral", "qwen2", "qwen3"]
MBPP = [{"prompt": f"Add {n}.", "test_list": [f"assert f(0) == {n}"]} for n in range(10)]
SUMS = [{"body": "B.", "question": f"{n}?", "answer": f"{n} (pears)"} for n in range(10)]
PLUGIN = {
    "mine.py": "def mine(completions, **_): return [len(each) for each in completions]",
    "run.toml": CONFIG.format(steps=1).replace("held_out", 'reward = "mine", held_out'),
}
TASKS = {"sums": ([*SUMS, {"question": "Total", "answer": 45}], {}), "plug-in": (SUMS, PLUGIN)}
TASKS |= {} if sandbox_problem() else {"mbpp": (MBPP, {"allow-code": ""})}


def lay_out(folder, case, steps=1):
    shutil.copytree(CASES / case, folder / "model")
    rows = ({"question": f"What is {n} + {7 - n}?", "answer": 7} for n in range(10))
    (folder / "tasks.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    (folder / "run.toml").write_text(CONFIG.format(steps=steps))


@pytest.fixture(scope="module")
def begun(tmp_path_factory, release):
    root = tmp_path_factory.mktemp("begun")
    for name in (*CORRECTED, *ARCHITECTURES, "changed"):
        lay_out(root / name, name if (CASES / name).exists() else "turn-end")
    misread = root / "tokenizer-class" / "model"
    edit_json(misread / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    edit_json(misread / "tokenizer.json", normalizer={"type": "Lowercase"})
    for name in ARCHITECTURES:
        tied = name in ("gpt2", "qwen3")
        model = root / name / "model"
        save_model(name, model, sliding_window=None, tie_word_embeddings=tied)
        AutoTokenizer.from_pretrained(model).save_pretrained(model)  # As its class would have it.
    for name, (rows, files) in TASKS.items():
        lay_out(root / name, "turn-end")
        (root / name / "tasks.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        for file, text in files.items():
            (root / name / file).write_text(text)
    script = Path(__file__).parents[1] / "support" / "released_runs.py"
    subprocess.run([*Released(root, release).python, script, *root.iterdir()], check=True)
    return root


def open_today(folder, fresh=False):
    plugins = [f"{path}:{path.stem}" for path in folder.glob("*.py")]
    abilities = abilities_from((folder / "allow-code").exists(), plugins)
    rank0 = Rank0(config := load_config(folder / "run.toml"), abilities)
    shutil.rmtree(scratch := folder / "scratch", ignore_errors=True)
    scratch.mkdir()
    with Home(folder / "home") as home:
        return rank0, open_run(home, config, abilities, rank0, scratch, fresh)[0]


def policy_of(rank0, results, saved, folder):
    rank0.start(results.description, saved, results.run.body.recipe)
    rank0.publish(folder)
    rank0._learner.flush()
    return read_files(folder)


@pytest.mark.parametrize("case", CORRECTED)
def test_a_released_run_keeps_its_recipe_and_a_fresh_one_is_corrected(begun, case):
    folder = begun / case
    stored = find_results(folder / "home", None)
    rank0, resumed = open_today(folder)
    assert resumed.run.digest == stored.run.digest
    assert read_files(resumed.pages) == read_files(folder / "pages")
    policy = policy_of(rank0, resumed, resumed.state(1), folder / "policy")
    assert policy == read_files(folder / "released")

    old, new = stored.run.body.recipe, open_today(folder, fresh=True)[1].run.body.recipe
    differences = {
        "turn-end": new.sampling.stop - old.sampling.stop == {259},
        "thinking-ends": bool(new.sampling.visible) and not old.sampling.visible,
        "tied-flag": new.model.parameters - old.model.parameters == 264 * 32,
        "tokenizer-class": new.sources != old.sources,
    }
    assert differences[case]


@pytest.mark.parametrize("name", TASKS)
def test_a_released_run_keeps_its_tasks_and_graders_and_a_fresh_one_is_corrected(begun, name):
    stored = find_results((folder := begun / name) / "home", None)
    for _ in ("by its recipe", "by its origin"):
        resumed = open_today(folder)[1]
        assert (resumed.run.digest, resumed.run.body.recipe.grades_by) == (stored.run.digest, 1)
        assert read_files(resumed.pages) == read_files(folder / "pages")
    fresh = open_today(folder, fresh=True)[1].run.body
    assert (fresh.recipe.grades_by, fresh.required_features) == (2, ())
    assert fresh.graders == stored.run.body.graders
    assert fresh.sources != stored.run.body.sources


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_released_architecture_gives_the_same_policy_and_requires_nothing(begun, architecture):
    rank0, results = open_today(folder := begun / architecture, fresh=True)
    assert results.run.body.required_features == ()
    assert policy_of(rank0, results, None, folder / "policy") == read_files(folder / "released")


def test_a_changed_config_does_not_resume_a_released_run(begun):
    changed = begun / "changed"
    stored = find_results(changed / "home", None)
    (changed / "run.toml").write_text(CONFIG.format(steps=1).replace("held", 'system = "s", held'))
    assert open_today(changed)[1].run.digest != stored.run.digest
    (changed / "run.toml").write_text(CONFIG.format(steps=1).replace("tokens = 6", "tokens = 5"))
    results = open_today(changed)[1]
    assert results.run.digest != stored.run.digest
    assert results.run.body.recipe.sampling.max_tokens == 5


@pytest.mark.crowded
def test_a_released_home_trains_on_with_its_old_stop_tokens(commands, released):
    """The released trainer has finished, and so has deleted its pages of tasks."""
    lay_out(commands.folder, "turn-end", steps=1)
    joining = released.bootstrap()
    for steps, owner in enumerate((released, commands), 1):
        (commands.folder / "run.toml").write_text(CONFIG.format(steps=steps))
        trainer, ready = owner.start("trainer", "trainer", "start", "run.toml", *joining)
        (run,) = (commands.folder / "trainer" / "results").iterdir()
        assert (ready["run"][:8], ready["step"]) == (run.name, steps - 1)
        worker, _ = released.start("worker", "node", "start", "--role", "inference", *joining)
        *_, ending = map(json.loads, trainer.stdout)
        assert (trainer.wait(), worker.wait(90)) == (0, 0)
        assert sum(each["trained_on"] for each in ending["nodes"]) == 2 * steps
        assert not any(each["slashed"] for each in ending["nodes"])
    assert find_results(commands.folder / "trainer", None).run.body.recipe.sampling.stop == {257}
