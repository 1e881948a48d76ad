"""Which run a config opens, with the real `Preparer` deriving the recipes."""

import json
import os
import shutil
from contextlib import closing

import pytest
from huggingface_hub import constants
from peft import PeftConfig
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from node.errors import UserError
from node.model import precision
from node.protocol.fields import decode
from node.protocol.tasks import Index, Page
from node.rewards.capabilities import capabilities_from
from node.runtime.home import Home
from tests.support.folders import CASES, edit_json
from tests.support.opening import correct_the_prompts, open_table
from trainer.model import model_hashes
from trainer.model.adapter_files import _write_config, with_its_base
from trainer.state.database import Database, saved_step
from trainer.state.results import find_results

ROWS = [{"question": f"{n}+4?", "answer": n + 4} for n in range(10)]
TURN_END, EOS = 259, 257
BY_OWNER, BY_WORKER = {"graded_by": "owner"}, {"graded_by": "worker"}


class Owner:
    def __init__(self, folder, home):
        self.folder, self.home = folder, home
        shutil.copytree(CASES / "turn-end", folder / "model")
        self.write_tasks(ROWS)

    def write_tasks(self, rows, ending="\n"):
        (self.folder / "tasks.jsonl").write_text("".join(json.dumps(r) + ending for r in rows))

    def write_reward(self, value):
        """It is in a module that the plug-in imports. Returns the keywords that use it."""
        (self.folder / "reward.py").write_text("from helper import mine")
        (self.folder / "helper.py").write_text(
            f"def mine(completions): return [{value}] * len(completions)"
        )
        return {"plugins": [f"{self.folder}/reward.py:mine"], "reward": "mine"}

    def open(self, flags=None, plugins=None, reward="number", held_out=2, keys=None, **changes):
        tasks = {"source": "tasks.jsonl", "held_out": held_out} | BY_WORKER | (keys or {})
        tasks |= {"reward": reward} if reward else {}
        table = {"model": "model", "steps": 4, "tasks": tasks} | changes
        capabilities = capabilities_from(False, plugins)
        return open_table(self.home, table, self.folder / "run.toml", capabilities, **flags or {})

    def run(self, **changes):
        return self.open(**changes).results.run.digest

    def train(self, step, **changes):
        """As far as the choice of a run can tell."""
        results = self.open(**changes).results
        results.state(step).mkdir()
        (results.state(step) / "__0_0.distcp").write_text("weights")
        with closing(Database(results.database)) as database:
            database.advance(saved=step)
        return results.run.digest


@pytest.fixture
def owner(tmp_path):
    with Home(tmp_path / "home") as home:
        yield Owner(tmp_path, home)


def change_a_weight(folder):
    tensors = load_file(path := folder / "model.safetensors")
    tensors[min(tensors)] = tensors[min(tensors)] + 1
    save_file(tensors, folder / "changed", {"format": "pt"})
    path.write_bytes((folder / "changed").read_bytes())


def use_a_gpu(monkeypatch):
    monkeypatch.setattr(precision, "computes_on_gpu", lambda: True)


def stored_tasks(results):
    (source,) = results.run.body.sources
    index = decode((results.pages / source.index.digest).read_bytes(), Index)
    pages = (decode((results.pages / page.digest).read_bytes(), Page) for _, page in index.pages)
    return [task for page in pages for task in page.tasks]


def test_a_run_keeps_its_recipe_and_tasks_where_newer_code_derives_others(owner, monkeypatch):
    first = owner.open()
    trained_on = stored_tasks(first.results)
    assert (len(trained_on), len(first.tasks.held_out)) == (8, 2)
    assert first.results.run.body.recipe.sampling.stop == {EOS, TURN_END}
    assert (first.config.training.ratio, first.news[:16]) == ("sampler", "a new run begins")
    correct_the_prompts(monkeypatch)
    use_a_gpu(monkeypatch)

    resumed = owner.open(steps=5)
    assert (resumed.results.run.digest, resumed.tasks) == (first.results.run.digest, first.tasks)
    assert stored_tasks(resumed.results) == trained_on
    assert resumed.news.endswith("at step 0; nothing that bears on it has changed")

    fresh = owner.open({"fresh": True}).results
    assert fresh.run.body.recipe.precision == "fp16"
    assert not {*stored_tasks(fresh)} & {*trained_on}
    assert owner.run() == fresh.run.digest


CHANGES = {
    "name": {"name": "other"},
    "seed": {"seed": 1},
    "precision": {"precision": "bf16"},
    "tasks.held_out": {"held_out": 1},
    "tasks.rewards.majority": {"reward": "majority"},
    "tasks.graded_by": {"keys": BY_OWNER},
    "tasks.system": {"keys": {"system": "s"}},
    "training.no_signal_weight": {"training": {"no_signal_weight": 0.5}},
    "training.learning_rate (3e-07 -> 0.1)": {"training": {"learning_rate": 0.1}},
    "training.loss": {"training": {"loss": "dapo"}},
    "training.ratio": {"training": {"ratio": "step"}},
    "length.overlong_penalty": {"length": {"overlong_penalty": 1}},
    "lora.rank": {"lora": {"rank": 2}},
    "sampling.temperature": {"sampling": {"temperature": 0.5}},
    "sampling.top_k": {"sampling": {"top_k": 5}},
    "sampling.stop": {"sampling": {"stop": ["."]}},
    "chat_template": {"chat_template": "Q: {{ messages[-1].content }}"},
    "tasks.order": {"keys": {"order": "given"}},
    "the tasks": {"keys": {"validation": "tasks.jsonl"}},
    "length.targets": {"length": {"targets": [4], "sentence": "{target}"}},
    "verification.eos_floor": {"verification": {"eos_floor": 0.1}},
}


def test_each_changed_config_has_a_run_of_its_own_and_finds_it_again(owner):
    runs = [owner.train(4)]
    for name, change in CHANGES.items():
        assert owner.run() == runs[0]
        opened = owner.open(**change)
        assert opened.news.startswith("a new run begins"), name
        assert name in opened.news.partition("this has changed")[2]
        runs.append(opened.results.run.digest)
    assert [owner.run(**each) for each in ({}, *CHANGES.values())] == runs
    assert (owner.open().results.state(4) / "__0_0.distcp").exists()
    assert find_results(owner.home.path, None).run.digest == runs[0]


def test_what_does_not_bear_on_the_result_begins_no_run(owner):
    first = owner.train(4)
    training = {"save_every": 1, "micro_batch_tokens": 64, "epsilon": 0.2, "optimizer_steps": 8}
    pool = {"start_with": 2, "max_per_subnet": 1, "invited": ["a" * 64]}
    others = {"keep": {"every": 1}, "verification": {"audit_rate": 1}, "evaluate_every": 1}
    assert owner.run(steps=9, training=training, pool=pool, **others) == first
    assert "past step 2 already" in owner.open(steps=2).news

    needing = owner.open(pool={"min_memory_gib": 1}).results
    assert (needing.succeeds, saved_step(needing.database)) == (first, 4)
    assert owner.run(pool={"min_memory_gib": 1}) == needing.run.digest


def test_a_model_is_known_by_its_bytes(owner):
    for name in "AB":
        shutil.copytree(owner.folder / "model", owner.folder / name / "model")
    change_a_weight(owner.folder / "B" / "model")
    first, other = owner.train(4, model="A/model"), owner.train(4, model="B/model")
    assert first != other
    (owner.folder / "A" / "model").rename(moved := owner.folder / "moved")
    (moved / "results.json").write_text("{}")
    assert owner.run(model="moved") == first
    edit_json(moved / "config.json", rms_norm_eps=0.5)
    assert owner.run(model="moved") not in (first, other)
    change_a_weight(owner.folder / "B" / "model")
    assert owner.run(model="B/model") not in (first, other)


def test_weights_are_hashed_again_only_once_they_were_written_to(owner, monkeypatch):
    read, hash_file = [], model_hashes.hash_file
    monkeypatch.setattr(model_hashes, "hash_file", lambda p: read.append(p.name) or hash_file(p))
    monkeypatch.setattr(model_hashes, "_SETTLED_NANOSECONDS", 0)
    assert (first := owner.run()) == owner.run()
    assert read.count("model.safetensors") == 1
    before = (path := owner.folder / "model" / "model.safetensors").stat()
    change_a_weight(path.parent)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    opened = owner.open()
    assert opened.results.run.digest != first
    assert opened.news.endswith("this has changed: the model's weights")


def test_a_model_from_the_hub_stays_at_its_revision(owner, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(owner.folder / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = owner.folder / "hub" / "models--org--model"

    def push(commit):
        change_a_weight(owner.folder / "model")
        shutil.copytree(owner.folder / "model", repository / "snapshots" / commit)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / "main").write_text(commit)
        return f"org/model@{commit}"

    old, config = push("a" * 40), {"model": "org/model", "lora": {"rank": 2}}
    first = owner.open(**config).results.run
    assert (first.body.recipe.model.name, first.body.recipe.lora.base) == ("org/model", old)
    new, resumed = push("b" * 40), owner.open(**config, steps=9)
    assert (resumed.results.run.digest, resumed.config.model) == (first.digest, old)
    _write_config(first.body.recipe.lora, old, owner.folder)
    written = PeftConfig.from_pretrained(owner.folder)
    assert (written.base_model_name_or_path, written.revision) == ("org/model", "a" * 40)
    (links := owner.folder / "links").mkdir()
    with_its_base(str(owner.folder), links)
    assert (links / "config.json").resolve().parent.name == "a" * 40
    other = owner.open(**config | {"model": new})
    assert other.news.endswith(f"this has changed: the model ({old} -> {new})")
    assert owner.open(**config, seed=1).config.model == new
    assert owner.run(**config | {"model": old}) == first.digest


def test_other_tasks_or_another_template_begin_a_new_run(owner):
    runs = {owner.run()}
    owner.write_tasks([row | {"answer": 7} for row in ROWS])
    runs.add(owner.run())
    (owner.folder / "model" / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    assert len({*runs, owner.run()}) == 3


def test_an_edited_reward_begins_a_new_run_where_workers_grade(owner):
    first = owner.train(1, **owner.write_reward(1))
    assert owner.run(**owner.write_reward(2)) != first


def test_an_owner_who_grades_may_edit_the_reward_until_the_run_has_ended(owner, monkeypatch):
    first = owner.train(1, **owner.write_reward(1), keys=BY_OWNER)
    owner.write_tasks([row | {"answer": 7} for row in ROWS])
    edited = owner.open(**(reward := owner.write_reward(2)), keys=BY_OWNER)
    assert edited.results.run.digest == first
    assert edited.news.endswith("this has changed: the tasks, the reward's code")
    correct_the_prompts(monkeypatch)
    weighted = reward | {"reward": None, "keys": BY_OWNER | {"rewards": {"mine": 5}}}
    assert owner.train(4, **weighted) == first

    assert owner.run(**weighted) == first
    owner.write_reward(3)
    assert owner.run(**weighted) != first


def test_other_answers_begin_a_new_run_once_it_has_ended_early(owner):
    first = owner.train(1, keys=BY_OWNER)
    owner.open(keys=BY_OWNER).results.last_head.touch()
    owner.write_tasks([row | {"answer": 7} for row in ROWS])
    assert owner.run(keys=BY_OWNER) != first


def test_resume_goes_on_with_other_settings_which_are_then_the_runs(owner):
    first, faster, resume = owner.train(2), {"training": {"learning_rate": 0.1}}, {"resume": True}
    opened = owner.open(resume, **faster)
    assert opened.news.endswith("step 2; this has changed: training.learning_rate (3e-07 -> 0.1)")
    assert opened.results.run.digest == owner.run(**faster) == first

    longer = owner.open(resume, sampling={"max_tokens": 7}).results
    assert (longer.succeeds, longer.run.body.recipe.sampling.max_tokens) == (first, 7)
    assert (longer.state(saved_step(longer.database)) / "__0_0.distcp").read_text() == "weights"
    assert owner.run(**faster) == first

    with pytest.raises(UserError, match=r"do not fit what has changed: lora"):
        owner.open(resume, lora={"rank": 2})
    change_a_weight(owner.folder / "model")
    with pytest.raises(UserError, match="do not fit what has changed: the model's weights"):
        owner.open(resume)


def test_a_continued_run_is_not_taken_for_one_from_the_configs_model(owner):
    flags, other = {"continue_from": (first := owner.train(4))}, {"seed": 1}
    continued = owner.train(1, flags=flags, **other)
    assert owner.train(4, **other) == owner.run(flags=flags, **other) == continued
    assert owner.run(**other) not in (first, continued)
    owner.train(6, steps=6)
    assert owner.run(flags=flags, **other) != continued


def test_a_change_that_means_nothing_resumes_the_run_and_is_remembered(owner, monkeypatch):
    first = owner.run()
    owner.write_tasks(ROWS, ending="\r\n")
    assert owner.run(precision="fp32") == first
    correct_the_prompts(monkeypatch)
    assert owner.run(precision="fp32") == first


@pytest.mark.parametrize("pattern", ["pages/*", "held-out.*"])
def test_damaged_tasks_are_made_anew_and_never_silently_given_up(owner, monkeypatch, pattern):
    first = owner.open()
    path = max(first.results.folder.glob(pattern), key=lambda each: each.stat().st_size)
    sound = path.read_bytes()
    path.write_bytes(sound[:-1])
    use_a_gpu(monkeypatch)
    resumed = owner.open()
    assert resumed.results.run.digest == first.results.run.digest
    assert (resumed.tasks, path.read_bytes()) == (first.tasks, sound)
    path.unlink()
    correct_the_prompts(monkeypatch)
    with pytest.raises(UserError, match=r"are damaged, .* begin another run with --fresh"):
        owner.open()


def test_a_template_that_prints_the_date_keeps_the_day_on_which_the_run_began(owner, monkeypatch):
    path = owner.folder / "model" / "chat_template.jinja"
    path.write_text("{{ strftime_now('%d %b %H:%M:%S.%f') }}" + path.read_text())
    keys = owner.write_reward(1) | {"keys": BY_OWNER}
    first = owner.open(**keys)
    owner.write_tasks([row | {"answer": 0} for row in ROWS])
    edited = owner.open(**keys)
    assert edited.results.run.digest == first.results.run.digest
    assert "this has changed: the tasks" in edited.news
    fresh = owner.open({"fresh": True}, **keys)
    places = [[json.loads(t.answer)["place"] for _, t in e.tasks.held_out] for e in (first, fresh)]
    assert places[0] == places[1]
    assert fresh.tasks.held_out[0][1].prompt != first.tasks.held_out[0][1].prompt


def test_epochs_give_the_steps_and_more_of_them_go_on_with_the_run(owner):
    changes = {"steps": 0, "training": {"groups_per_step": 3}}
    first, longer = (owner.open(epochs=each, **changes) for each in (1.5, 4))
    assert (first.config.steps, longer.config.steps) == (3, 8)  # 8 tasks fill 2 steps.
    assert first.results.run == longer.results.run
    assert owner.open(epochs=4, **changes | {"steps": 5}).config.steps == 5


def test_a_validation_set_and_a_longest_prompt_and_a_template_shape_the_tasks(owner):
    rows = [{"question": "9" * length, "answer": 1} for length in (1, 2, 3, 30)]
    (owner.folder / "mine.jsonl").write_text("\n".join(map(json.dumps, rows)))
    template = "Q{{ messages[-1].content }}A"
    keys = {"validation": "mine.jsonl", "max_prompt_tokens": 20}
    opened = owner.open(keys=keys, chat_template=template)
    tasks, tokenizer = opened.tasks, AutoTokenizer.from_pretrained(opened.results.description)
    assert (sum(each.count for each in tasks.sources), tasks.too_long) == (len(ROWS), 1)
    assert [tokenizer.decode(task.prompt) for _, task in tasks.held_out] == ["Q9A", "Q99A", "Q999A"]
    assert tokenizer.chat_template == template
    with pytest.raises(UserError, match=r"no prompt fits in tasks\.max_prompt_tokens = 1"):
        owner.open(keys={"max_prompt_tokens": 1})
