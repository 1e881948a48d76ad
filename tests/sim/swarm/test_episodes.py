import json
import shutil
import tomllib

import pytest
import tomli_w
from playwright.sync_api import expect

from tests.support.browser import open_browser
from tests.support.runs import simulate
from tests.support.sandbox import needs_sandbox
from tests.support.talker import EXAMPLES, build_talker, rows_in

KINDS = ("tools", "python", "textarena", "reasoning-gym", "verifiers")


@pytest.mark.soak
def test_the_model_learns_from_observations_and_three_cheats_are_slashed(commands):
    report = simulate(commands, "episodes")
    assert report["eval_before"] < 0.5 < 0.9 <= report["eval_after"]
    assert report["history"][-1]["turns"] == 2
    cheats = [node for node in report["nodes"] if node["slashed"]]
    assert [node["forged_trained_on"] for node in cheats] == [0, 0, 0]
    (forger,) = [node for node in cheats if node["behaviour"] == "forged-observation"]
    advice = commands.mistake("node", "verify", forger["evidence"])
    assert "pass --plugin FILE:Told" in advice
    told = f"--plugin={EXAMPLES.parents[1]}/sim/scenarios/told.py:Told"
    result = commands.run("node", "verify", forger["evidence"], told)
    assert result.stdout.endswith("The replay finds: fraud.\n"), result.stderr
    if shutil.which("chromium"):
        with open_browser() as page:
            page.goto(f"file://{report['dashboard']}")
            speakers = page.locator(".conversation").first.locator("small")
            expect(speakers).to_have_text(["model", "environment", "model"])


@pytest.mark.slow
@needs_sandbox
@pytest.mark.timeout(900)
def test_each_kind_of_environment_is_verified_and_trained_on(commands, monkeypatch):
    """The examples in one mix, through an adapter, beside tasks that have no environment."""
    monkeypatch.setenv("PYTHONPATH", str(EXAMPLES / "phone_book"), ":")
    mix = [tomllib.loads((EXAMPLES / f"{each}.toml").read_text())["tasks"] for each in KINDS]
    rows = rows_in(commands.folder, {"question": "2 + 2?", "answer": 4})
    mix[1]["source"] = rows
    mix[3]["environment_options"]["size"] = 50
    mix += [{"environment": "Ages"}, {"source": rows}]
    training = {"groups_per_step": 24, "online_filter": False, "async_level": 0}
    run = {
        "model": str(build_talker(commands.folder / "talker")),
        "steps": 3,
        "evaluate_every": 0,
        "tasks": {"held_out": 8, "mix": [m | {"weight": 1} for m in mix]},
        "sampling": {"group_size": 6, "max_tokens": 400, "max_turns": 3, "max_turn_tokens": 2},
        "training": training,
        "lora": {"rank": 2},
    }
    plugins = ["ages.py:Ages", "counter.py:Counter", "counter.py:closeness"]
    scenario = {
        "plugins": [f"{EXAMPLES}/{each}" for each in plugins],
        "nodes": [{"name": "worker", "allow_code": True}],
        "run": run,
    }
    (commands.folder / "a.toml").write_text(tomli_w.dumps(scenario))
    report = simulate(commands, "a.toml")
    assert [node["rejected"] for node in report["nodes"]] == [0, 0], json.dumps(report["nodes"])
    found = {name.partition("@")[0] for s in report["history"] for name in s if s[name]}
    observed = ("Ages", "Counter", "python", "textarena:GuessTheNumber-v0", "verifiers:phone-book")
    assert found >= {f"observations/{name}" for name in observed}
    assert found >= {"groups/reasoning-gym:basic_arithmetic", "groups/owner", "grad_norm"}
    assert found >= {"tool_calls", "tool_errors", "rewards/closeness", "rewards/environment"}
