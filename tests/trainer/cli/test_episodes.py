"""Episodes with no swarm, as an owner tries them."""

import pytest

from tests.support.offline import offline as offline
from tests.support.talker import EXAMPLES, build_talker, rows_in

COUNTER = [f"--plugin={EXAMPLES}/counter.py:{name}" for name in ("Counter", "closeness")]
MINE = """
def tools(completions, **_):
    assert all(each[0]["role"] == "assistant" for each in completions)
    return [sum(message["role"] == "tool" for message in each) for each in completions]
"""


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    return build_talker(tmp_path_factory.mktemp("talker"))


def test_try_runs_whole_episodes_and_functions_get_what_trl_gives(commands, talker):
    (commands.folder / "mine.py").write_text(MINE)
    rows = rows_in(commands.folder, {"prompt": [{"role": "user", "content": "Count. "}]})
    (commands.folder / "run.toml").write_text(f"""
        model = "{talker}"
        steps = 1
        sampling = {{ group_size = 64, max_tokens = 300, max_turns = 3, max_turn_tokens = 1 }}
        [tasks]
        source = "{rows}"
        environment = "Counter"
        rewards = {{ closeness = 1, tools = 10 }}
    """)
    lines = commands.json("trainer", "try", "run.toml", *COUNTER, "--plugin=mine.py:tools")
    (group,) = [each for each in lines if each["event"] == "group"]
    assert '"name": "increment"' in group["prompt"]
    target = group["prompt"].split("Count. Raise the counter to ")[1]
    results = set()
    for each in group["completions"]:
        calls = [c["function"] for m in each["messages"] for c in m.get("tool_calls", ())]
        value = sum(call["arguments"].get("step", 0) for call in calls)
        own = [m["content"] for m in each["messages"] if m["role"] == "tool"]
        results.update(own)
        assert each["reward"] == pytest.approx(
            1 / (1 + abs(value - int(target[0]))) + 10 * len(own)
        )
    assert results >= {"2", "{'error': 'Tool python not found.'}"}


def test_eval_runs_a_librarys_game_by_its_id(offline, talker):
    game = ("--tasks", "textarena:GuessTheNumber-v0", "--held-out", 20)
    limits = ("--samples", 2, "--max-turns", 3, "--max-turn-tokens", 1)
    (scores,) = offline.json("eval", talker, *game, *limits)
    assert scores["count"] == 20
    assert 0 < scores["mean_reward"] < 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("tiny", "--environment", "Maze"), "pass --plugin FILE.py:Maze"),
        (("a.csv", "--environment", "Counter", COUNTER[0]), "has no get_reward"),
        (("textarena:a b",), "must be a plain id"),
    ],
)
def test_a_mistake_is_named(offline, arguments, message):
    (offline.folder / "a.csv").write_text("prompt,level\nGo.,1\n")
    assert message in offline.mistake("tasks", *arguments)
