import json
import signal
from pathlib import Path

import psutil
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from node.errors import UserError
from node.runtime.home import Home
from sim.scenarios.loading import load_scenario
from tests.support.runs import PRIVATE, simulate
from tests.support.sandbox import needs_sandbox
from tests.support.waiting import has_ended, wait_for
from tests.support.weights import read_files

EXAMPLES = Path(__file__).parents[3] / "examples"


def test_tiny_learns(commands):
    report = simulate(commands, "tiny")
    assert report["eval_before"] < 0.5
    assert report["eval_after"] >= 0.9
    assert sum(node["trained_on"] for node in report["nodes"]) == 16 * report["steps"]
    assert Path(report["final_model"]).is_relative_to(commands.folder / "run")
    model = AutoModelForCausalLM.from_pretrained(report["final_model"])
    prompts = AutoTokenizer.from_pretrained(report["final_model"])([f"{n}203=" for n in range(5)])
    answers = model(torch.tensor(prompts["input_ids"])).logits[:, -1].argmax(1)
    assert (answers == torch.arange(5)).sum() >= 4


@pytest.mark.soak
@pytest.mark.timeout(1200)
def test_the_demo_learns_and_slashes_its_cheater(commands):
    report = simulate(commands, "demo")
    assert report["eval_before"] < 0.5
    assert report["eval_after"] >= 0.9
    assert [node["trained_on"] for node in report["nodes"] if node["slashed"]] == [0]


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_thirteen_cheats_are_slashed_with_evidence_and_the_model_still_learns(commands):
    report = simulate(commands, "cheaters")
    assert report["eval_after"] >= 0.9
    cheats = {node["behaviour"]: node for node in report["nodes"] if node["slashed"]}
    assert len(cheats) == 13
    for node in cheats.values():
        assert 1 <= node["forgeries"] <= 5, node
        assert node["forged_trained_on"] == 0, node
    for name in ("planted-answer", "blind-approval", "false-accusation"):
        result = commands.run("node", "verify", cheats[name]["evidence"])
        assert result.stdout.endswith("The replay finds: fraud.\n"), result.stderr


@pytest.mark.soak
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_no_forged_group_is_trained_on_and_no_honest_node_is_slashed(
    commands, capsys, precision, seed
):
    options = ("--precision", precision, "--seed", seed, "--dir", "run")
    report = commands.json("sim", "run", "cheaters", *options)[-1]
    honest = [node for node in report["nodes"] if node["behaviour"] == "honest"]
    cheats = [node for node in report["nodes"] if node["behaviour"] != "honest"]
    forged, trained = (sum(n[name] for n in cheats) for name in ("forgeries", "forged_trained_on"))
    with capsys.disabled():
        print(
            f"\n{precision}, seed {seed}: {trained} groups of {forged} forgeries trained on,",
            f"{sum(node['slashed'] for node in cheats)} of {len(cheats)} cheats and",
            f"{sum(node['slashed'] for node in honest)} honest nodes slashed,",
            f"accuracy {report['eval_after']:.2f}, {report['seconds']:.0f} s",
        )
    assert trained == 0
    assert [node["name"] for node in honest if node["slashed"]] == []
    # A cheat that never got past its practice would prove nothing.
    assert [node["name"] for node in cheats if not node["forgeries"]] == []


EVERY_OPTION = """
crashes = 1
nodes = [{ name = "honest" }, { name = "chooser", behaviour = "chosen-prompts" }]
[run]
model = "tiny"
steps = 50
tasks = { source = "tiny", graded_by = "owner" }
sampling = { group_size = 8 }
pool = { start_with = 3 }
[run.training]
groups_per_step = 16
learning_rate = 1e-3
warmup_steps = 3
schedule = "cosine"
loss = "dapo"
ratio = "sampler"
async_level = 8
no_signal_weight = 0.1
"""


@pytest.mark.soak
def test_a_run_with_the_optional_parts_of_the_recipe_learns_through_a_crash(commands):
    (commands.folder / "a.toml").write_text(EVERY_OPTION)
    report = simulate(commands, "a.toml")
    last = report["history"][-1]
    assert report["eval_after"] >= 0.9
    assert (last["sampler_known"], last["completion_tokens"]) == (1, 1)
    assert min(last["resting_tasks"], last["sampler_gap"], last["tokens_per_second/validation"]) > 0
    assert max(step["staleness"] for step in report["history"]) >= 8
    (evidence,) = [node["evidence"] for node in report["nodes"] if node["slashed"]]
    assert commands.run("node", "verify", evidence).stdout.endswith("The replay finds: fraud.\n")


ADAPTED = """
crashes = 1
nodes = [{ name = "honest" }, { name = "lazy", behaviour = "no-adapter" }]
[run]
model = "tiny"
steps = 50
tasks = { source = "tiny" }
sampling = { group_size = 8 }
pool = { start_with = 3 }
lora = { rank = 8 }
training = { groups_per_step = 16, learning_rate = 2e-3, warmup_steps = 3, ratio = "sampler" }
"""


@pytest.mark.slow
def test_an_adapter_learns_through_a_crash_and_every_form_of_it_is_the_same_model(commands):
    (commands.folder / "a.toml").write_text(ADAPTED)
    report = simulate(commands, "a.toml")
    assert report["eval_before"] < 0.5 < 0.9 <= report["eval_after"]
    (evidence,) = [node["evidence"] for node in report["nodes"] if node["slashed"]]
    assert commands.run("node", "verify", evidence).stdout.endswith("The replay finds: fraud.\n")
    model = AutoPeftModelForCausalLM.from_pretrained(report["final_adapter"])
    prompts = torch.tensor([[n, 2, 0, 3, 5] for n in range(5)])
    assert (model(prompts).logits[:, -1].argmax(1) == torch.arange(5)).sum() >= 4

    for name, options in (("final_adapter", ()), ("final_model", ("--merged",))):
        commands.json("trainer", "export", "--home", "run/homes/trainer", "--out", name, *options)
        assert read_files(commands.folder / name) == read_files(Path(report[name]))
    greedy = ("--tasks", "tiny", "--held-out", 100, "--samples", 1, "--temperature", 0)
    (scores,) = commands.json("trainer", "eval", "final_adapter", *greedy)
    assert scores["pass@1"] == report["eval_after"]


@pytest.mark.soak
def test_two_fsdp_ranks_learn(commands):
    assert simulate(commands, "sharded")["eval_after"] >= 0.9


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_a_trainer_that_is_killed_three_times_learns_and_counts_no_group_twice(commands):
    report = simulate(commands, "crash")
    assert report["eval_after"] >= 0.9
    assert len(report["resumed_at"]) == 3
    assert sum(node["trained_on"] for node in report["nodes"]) == 16 * report["steps"]


@pytest.mark.soak
@pytest.mark.timeout(1800)  # Beside a swarm of cheats it has a tenth of the machine.
def test_a_swarm_on_auto_survives_churn(commands):
    report = simulate(commands, "churn")
    assert report["eval_after"] >= 0.9
    trained = {node["name"] for node in report["nodes"] if node["trained_on"]}
    assert trained >= {"late", "new-1", "new-2", "node-6"}
    log = (commands.folder / "run" / "logs" / "node-4.log").read_text()
    assert log.count("joining run") == 2


@pytest.mark.soak
def test_the_example_plugin_trains(commands):
    report = simulate(commands, EXAMPLES / "plugin" / "scenario.toml")
    assert report["eval_after"] > max(0.6, report["eval_before"])


@pytest.mark.soak
@needs_sandbox
@pytest.mark.timeout(1200)
def test_math_and_code_train_together_and_code_goes_only_where_it_is_allowed(commands):
    report = simulate(commands, EXAMPLES / "mix" / "scenario.toml")
    nodes = {node["name"]: node for node in report["nodes"]}
    assert (nodes["coder"]["rewards"], nodes["careful"]["rewards"]) == (["math", "code"], ["math"])
    assert nodes["careful"]["accepted"] > 0
    for kind in ("groups/math", "groups/code"):
        assert sum(step.get(kind, 0) for step in report["history"]) > 0
    assert all(step["delta_bytes"] > 10_000 for step in report["history"])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_simulator(commands, number):
    simulator = commands.spawn("sim", "sim", "run", "tiny", "--dir", "run", "--json")
    assert "run" in json.loads(simulator.stdout.readline())
    family = psutil.Process(simulator.pid).children(recursive=True)
    assert len(family) >= 6
    simulator.send_signal(number)
    if simulator.wait() == 130:
        assert all(map(has_ended, family))
    else:
        assert number == signal.SIGKILL
        wait_for(lambda: all(map(has_ended, family)))


@pytest.mark.slow
def test_a_reader_that_leaves_ends_the_run_quietly(commands):
    simulator = commands.spawn("sim", "sim", "run", "tiny", "--dir", "run")
    simulator.stdout.close()
    assert simulator.wait() == 1
    assert commands.log("sim") == ""


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ('{name = "a", colour = 1}', "unknown key 'nodes.colour'"),
        ('{name = "a"}, {name = "a"}', "'a' is taken"),
        ('{name = "../a"}', "nodes.0..name"),
        ('{name = "a", behaviour = "rude"}', "unknown behaviour 'rude'"),
        ('{name = "a", role = "relay"}', "at least one honest inference node"),
    ],
)
def test_a_bad_scenario_says_why(tmp_path, nodes, message):
    (tmp_path / "a.toml").write_text(f"nodes = [{nodes}]\n[run]")
    with pytest.raises(UserError, match=message):
        load_scenario(str(tmp_path / "a.toml"))


@pytest.mark.soak
def test_the_report_counts_what_a_false_validator_lets_through_if_it_is_certified(commands):
    with Home(commands.folder / "run" / "homes" / "blind") as home:
        pool = f'validators = ["{home.key.public}"], own_validator = false, start_with = 3'
    nodes = """nodes = [
        { name = "honest" },
        { name = "forger", behaviour = "planted-answer" },
        { name = "blind", role = "validator", behaviour = "blind-approval" },
    ]"""
    (commands.folder / "a.toml").write_text(f"{nodes}\n[run]{PRIVATE}pool = {{ {pool} }}")
    report = commands.json("sim", "run", "a.toml", "--steps", 12, "--dir", "run")[-1]
    honest, forger, blind = (node["forged_trained_on"] for node in report["nodes"])
    assert honest == 0 < forger == blind
