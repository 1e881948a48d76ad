"""Every frozen trainer's home opens whole and goes on from its step, wherever it is killed."""

import itertools
import json
import shutil
import sqlite3
from contextlib import closing

import msgspec
import pytest
import tomli_w

from node.errors import UserError
from node.protocol.ledger import verify_chain
from node.runtime.home import Home
from node.runtime.migration import needs_migration
from node.runtime.scratch import PREFIX
from tests.support.folders import edit_json
from tests.support.frozen import facts_of_state, frozen_names, thaw
from tests.support.killing import is_killed_at
from tests.support.opening import correct_the_prompts, open_table
from tests.support.waiting import wait_for
from trainer.config_loading import config_from, load_config
from trainer.metrics.events import read_events
from trainer.run.preparer import Preparer
from trainer.run.requested import RequestedRun
from trainer.run.successor import succeed
from trainer.state.database import Database, saved_step
from trainer.state.results import find_results, stored_results
from trainer.tasks.environments import owners_capabilities
from trainer.toml_tables import read_toml

NAMES = frozen_names()
TRAINED_WHEN_SLOW = ("1afa20d/math", "0f5df01/owner")


def needs_a_successor(name):
    """The first release graded by version 1, and the second framed turns in another way."""
    return name.startswith("1afa20d") or name.endswith("episodes")


def open_in(it, flags=None, **changes):
    table = read_toml(it.config)
    for key, value in changes.items():
        table[key] = table.get(key, {}) | value if isinstance(value, dict) else value
    capabilities = owners_capabilities(
        config_from(table, it.config).tasks.sources, False, it.plugins
    )
    with Home(it.trainer) as home:
        return open_table(home, table, it.config, capabilities, **flags or {})


def query(path, text):
    with closing(sqlite3.connect(path)) as database:
        return database.execute(text).fetchall()


def members_in(path):
    rows = query(path, "SELECT key, member FROM members")
    return {key: msgspec.msgpack.decode(member) for key, member in rows}


def contents_of(folder):
    """Of all that a run's folder or a home holds. SQLite's bytes differ where its rows do not."""
    found = {}
    for path in folder.rglob("*"):
        name = path.relative_to(folder).as_posix()
        if path.suffix == ".sqlite":
            with closing(sqlite3.connect(path)) as database:
                found[name] = [*database.iterdump(), *database.execute("PRAGMA user_version")]
        elif path.is_file() and PREFIX not in name and not name.endswith(("-wal", "-shm", "lock")):
            found[name] = path.read_bytes()
    return found


@pytest.mark.parametrize("name", NAMES)
def test_an_unchanged_config_goes_on_from_its_step_with_all_that_it_had(name, tmp_path):
    it = thaw(name, tmp_path)
    expected, before = it.expected, members_in(it.results / "ledger.sqlite")
    stated = read_toml(it.config)
    opened = open_in(it)
    results, step = opened.results, expected["step"]

    assert opened.news.startswith(f"resuming run {expected['run'][:8]} at step {step}")
    assert (results.succeeds if needs_a_successor(name) else results.run.digest) == expected["run"]
    assert ("as its successor" in opened.news) == needs_a_successor(name)
    assert not results.run.body.recipe.has_outdated_graders
    assert opened.config.training.ratio == stated["training"].get("ratio", "step")
    by_owner = stated["tasks"].get("graded_by") == "owner"
    assert results.run.body.recipe.is_graded_by_owner == by_owner
    assert facts_of_state(results.state(saved_step(results.database))) == expected["state"]
    rewards = [each["reward"] for each in read_events(results.metrics) if each["event"] == "step"]
    assert rewards == expected["rewards"]
    assert results.read_tasks() == opened.tasks

    old = find_results(it.trainer, expected["run"])
    for table, count in expected["rows"].items():
        if table != "allowances":
            assert query(old.database, f"SELECT COUNT(*) FROM {table}") == [(count,)]
    with closing(Database(old.database)) as database:
        events = [
            e for entry in verify_chain(old.run, database.entries()) for e in entry.body.events
        ]
    now = members_in(results.database)
    assert now.keys() == before.keys()
    for key, member in before.items():
        told = sum(each.credit for each in events if each.key == key) * needs_a_successor(name)
        assert now[key]["counts"].get("credit", 0) + told == member["counts"].get("credit", 0)
        assert (now[key]["slashed"], now[key]["trust"]) == (member["slashed"], member["trust"])
        assert not member["slashed"] or now[key]["ban_number"]

    again = open_in(it, steps=1000)
    assert (again.results.run, again.config.training) == (results.run, opened.config.training)
    assert again.news.endswith("nothing that bears on it has changed")
    assert open_in(it, training={"learning_rate": 0.5}).news.startswith("a new run begins")


@pytest.mark.parametrize("name", [each for each in NAMES if not needs_a_successor(each)])
def test_a_run_is_read_once_more_and_then_known_without_that(name, tmp_path, monkeypatch):
    it, misread = thaw(name, tmp_path / "first"), thaw(name, tmp_path / "second")
    stored = find_results(it.trainer, it.expected["run"]).read_tasks()
    opened = open_in(it)
    assert (opened.results.run.digest, opened.tasks.sources) == (it.expected["run"], stored.sources)
    assert [t.prompt for _, t in opened.tasks.held_out] == [t.prompt for _, t in stored.held_out]
    correct_the_prompts(monkeypatch)
    assert open_in(it).results.run.digest == it.expected["run"]
    assert load_config(it.results / "config.toml").training.ratio in ("step", "sampler")
    news = open_in(misread).news
    assert f"at step {it.expected['step']} as its successor" in news
    assert "was made by rules since corrected" in news


@pytest.mark.parametrize("name", ["1afa20d/math", "1afa20d/misread", "0f5df01/plugin"])
def test_other_tasks_do_not_take_over_a_stored_run_unless_asked_to(name, tmp_path):
    it = thaw(name, tmp_path / "first")
    rows = [json.loads(line) for line in (it.folder / "tasks.jsonl").read_text().splitlines()]
    text = "".join(json.dumps({k: f"9{v}" for k, v in row.items()}) + "\n" for row in rows[3:])
    (it.folder / "tasks.jsonl").write_text(text)
    assert open_in(it).news.startswith("a new run begins")

    it = thaw(name, tmp_path / "second")
    (it.folder / "tasks.jsonl").write_text(text)
    results = open_in(it, {"resume": True}).results
    assert (results.succeeds, saved_step(results.database)) == tuple(
        it.expected[each] for each in ("run", "step")
    )


@pytest.mark.parametrize(
    "changes", [{"training": {"learning_rate": 0.5}}, {"tasks": {"held_out": 1}}]
)
def test_other_settings_do_not_take_over_a_stored_run(changes, tmp_path):
    it = thaw("0f5df01/finished", tmp_path)
    assert open_in(it, **changes).news.startswith("a new run begins")
    assert open_in(it).results.run.digest == it.expected["run"]


def test_a_waiting_group_that_version_1_graded_is_dropped_and_never_judged(tmp_path):
    it = thaw("0f5df01/math", tmp_path)
    (digest, record), *others = query(
        path := it.results / "ledger.sqlite", "SELECT digest, record FROM submissions"
    )
    with closing(sqlite3.connect(path)) as database, database:
        older = record.replace(b"grader_version\x02", b"grader_version\x01")
        database.execute("UPDATE submissions SET record = ? WHERE digest = ?", (older, digest))
    open_in(it)
    assert {*query(path, "SELECT digest FROM waiting")} == {each[:1] for each in others}


def test_a_stored_run_is_not_taken_for_one_of_another_model_of_the_same_name(tmp_path):
    it = thaw("0f5df01/finished", tmp_path)
    path = it.results / "config.toml"
    path.write_text(path.read_text().replace(read_toml(path)["model"], str(it.folder / "model")))
    other = shutil.copytree(it.folder / "model", tmp_path / "other" / "model")
    weights = (other / "model.safetensors").read_bytes()
    (other / "model.safetensors").write_bytes(weights[:-2] + b"\0\0")
    assert open_in(it, model=str(other)).news.startswith("a new run begins")


def test_a_database_gets_what_its_readers_once_made_up_for(tmp_path):
    it = thaw("1afa20d/math", tmp_path)
    path = it.results / "ledger.sqlite"
    key, member = next(each for each in members_in(path).items() if each[1]["receipts"])
    next(iter(member["receipts"].values()))["outcome"] = "pending"
    with closing(sqlite3.connect(path)) as database, database:
        row = (msgspec.msgpack.encode(member), key)
        database.execute("UPDATE members SET member = ? WHERE key = ?", row)
    stored_results(it.trainer)
    outcomes = [r["outcome"] for m in members_in(path).values() for r in m["receipts"].values()]
    assert "stale" in outcomes
    assert "pending" not in outcomes
    with closing(Database(path)) as database:
        assert database.progress.slots_from == it.expected["step"]

    it = thaw("0f5df01/plugin", tmp_path / "later")
    path = it.results / "ledger.sqlite"
    allowed = query(path, "SELECT * FROM allowances")
    stored_results(it.trainer)
    assert query(path, "SELECT * FROM allowances") == [row for row in allowed if row[1]] != allowed


def test_a_run_from_a_newer_release_is_refused_and_left_alone(tmp_path):
    it = thaw("0f5df01/finished", tmp_path)
    edit_json(path := it.results / "run.json", version=3)
    written = path.read_bytes()
    with pytest.raises(UserError, match="format 3, from a newer release"):
        stored_results(it.trainer)
    assert path.read_bytes() == written


def test_a_database_that_cannot_be_migrated_is_named_and_left_as_it_was(tmp_path):
    it = thaw("1afa20d/math", tmp_path)
    with closing(sqlite3.connect(it.results / "ledger.sqlite")) as database, database:
        database.execute("UPDATE members SET member = x'c1'")
    before = contents_of(it.results)
    with pytest.raises(UserError, match=r"ledger\.sqlite is damaged .* restore it from a backup"):
        stored_results(it.trainer)
    assert contents_of(it.results) == before


def test_a_stored_run_can_be_handed_to_the_owners_grading(tmp_path):
    it = thaw("0f5df01/math", tmp_path)
    table = read_toml(it.config)
    table["tasks"].pop("reward", None)
    it.config.write_text(tomli_w.dumps(table))
    results = open_in(it, {"resume": True}, tasks={"rewards": {"math": 2}}).results
    assert results.succeeds == it.expected["run"]
    assert results.run.body.recipe.is_graded_by_owner


def test_a_home_is_not_migrated_under_a_daemon_that_holds_it(tmp_path):
    it = thaw("0f5df01/finished", tmp_path / "thawed")
    with Home(tmp_path / "home") as home:
        shutil.copytree(it.trainer / "results", home.path / "results")
        with pytest.raises(UserError, match=r"in use .* earlier release"):
            stored_results(home.path)
        assert needs_migration(home.path)


@pytest.mark.parametrize("name", ["1afa20d/math", "0f5df01/owner"])
def test_a_kill_at_any_point_of_a_migration_loses_nothing(name, tmp_path):
    stored = thaw(name, tmp_path).trainer
    shutil.rmtree(stored / "runs")  # Which no step touches, and which is slow to copy.
    stored_results(whole := shutil.copytree(stored, tmp_path / "whole"))
    wanted = contents_of(whole)
    for point in itertools.count():
        home = shutil.copytree(stored, tmp_path / "killed")
        was_killed = is_killed_at(point, lambda home=home: stored_results(home))
        stored_results(home)
        assert contents_of(home) == wanted, point
        shutil.rmtree(home)
        if not was_killed:
            break
    assert point > 20


def test_a_kill_at_any_point_of_a_succession_loses_nothing(tmp_path):
    it = thaw("1afa20d/math", tmp_path)
    config = load_config(it.config)
    preparer = Preparer(owners_capabilities(config.tasks.sources, False, None), config.seed)
    asked = RequestedRun(config, (), preparer, tmp_path, tmp_path / "hashes.json")
    with Home(it.trainer) as home:
        (old,) = stored_results(home.path)
        config = asked.as_meant_for(old)
        draft, origin = asked.draft(config, old.began), asked.origin(config, {}, old.began)

        def work():
            return succeed(home, old, draft, origin, config.seed, is_unchanged=True).folder

        def facts(folder):
            return contents_of(folder) | {"run.json": None}  # It has the time.

        before, wanted = contents_of(old.folder), facts(folder := work())
        shutil.rmtree(folder)
        for point in itertools.count():
            was_killed = is_killed_at(point, work)
            if len(stored_results(home.path)) == 1:
                work()
            assert (contents_of(old.folder), facts(folder)) == (before, wanted), point
            shutil.rmtree(folder)
            if not was_killed:
                break
    assert point > 40


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            each, marks=pytest.mark.slow if each in TRAINED_WHEN_SLOW else pytest.mark.soak
        )
        for each in NAMES
    ],
)
def test_a_stored_run_trains_its_next_step(name, commands):
    """With the node that it had, which has no ticket, or else with a local worker."""
    it = thaw(name, commands.folder)
    step, updates = it.expected["step"], it.expected["state"]["updates"]
    it.config.write_text(tomli_w.dumps(read_toml(it.config) | {"steps": step + 1}))
    plugins = [word for each in it.plugins for word in ("--plugin", each)]
    options, local = (*plugins, *commands.bootstrap()), int(not it.node.exists())
    process, ready = commands.start(
        "trainer", "trainer", "start", it.config, *options, "--local", local
    )
    assert (ready["step"], ready["run"] != it.expected["run"]) == (step, needs_a_successor(name))
    if not local:
        following = ("--follow", ready["owner"], "--run", ready["run"], "--role", "inference")
        commands.start("node", "node", "start", *following, *options)
    ending = [json.loads(line) for line in process.stdout][-1]
    assert (process.wait(), ending["steps"]) == (0, step + 1), commands.log("trainer")
    state = facts_of_state(find_results(it.trainer, ready["run"]).state(step + 1))
    assert state["updates"] == updates + updates // step
    assert state["weights"] != it.expected["state"]["weights"]
    members = {each["key"]: each for each in ending["nodes"]}
    for each in it.expected["members"]:
        assert members[each["key"]]["slashed"] == each["slashed"]
    if not local and needs_a_successor(name):
        status = commands.status("node")
        (before,) = (each for each in it.expected["members"] if each["key"] == status["key"])
        assert members[status["key"]]["accepted"]
        wait_for(lambda: commands.status("node")["contributed"]["credit"] > before["credit"])
