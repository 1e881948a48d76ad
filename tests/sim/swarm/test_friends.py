"""Certified friends that train too, as real processes."""

import pytest

from tests.support.runs import simulate

TINY = """
nodes = [
    { name = "friend", role = "auto", certified = true, outbound_only = true },
    { name = "broken", role = "auto", certified = true, behaviour = "faulty-gradients" },
]

[run]
model = "tiny"
steps = 6
lora = { rank = 4 }
tasks = { source = "tiny-long", held_out = 0 }
sampling = { group_size = 8, max_tokens = 40 }
training = { groups_per_step = 64, optimizer_steps = 1, learning_rate = 1e-4 }
pool.start_with = 3
"""


def by_name(report):
    return {node["name"]: node for node in report["nodes"]}


@pytest.mark.slow
def test_a_friend_that_nobody_can_reach_trains_and_a_broken_card_is_named(commands):
    (commands.folder / "friends.toml").write_text(TINY)
    nodes = by_name(simulate(commands, "friends.toml"))
    assert nodes["friend"]["gradient_tokens"] > nodes["broken"]["gradient_tokens"] == 0
    assert "off the owner's" in nodes["broken"]["fault"]
    assert nodes["friend"]["fault"] is None
    assert nodes["own-validator"]["accepted"] == 0  # Nothing had to be checked.
    logs = commands.folder / "run" / "logs"
    assert "no more gradient jobs" in (logs / "broken.log").read_text()
    assert "broken (key" in (logs / "trainer.log").read_text()


@pytest.mark.soak
@pytest.mark.timeout(1200)
def test_the_scenario_learns_and_finds_the_cheat_and_the_broken_card(commands):
    report = simulate(commands, "friends")
    nodes = by_name(report)
    assert report["eval_after"] >= 0.9
    assert [name for name, node in nodes.items() if node["slashed"]] == ["cheater"]
    assert [name for name, node in nodes.items() if node["fault"]] == ["broken"]
    assert nodes["friend"]["gradient_tokens"]
