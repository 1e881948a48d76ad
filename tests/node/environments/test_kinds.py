"""Each kind of environment in text, with its real library."""

import json
import textwrap
from contextlib import closing, contextmanager

import pytest

from node.environments.env import EnvFailed
from node.environments.processes import EnvHostProcess
from node.environments.replies import read_reply
from node.environments.tool_calls import USUAL_FORMAT, written
from node.errors import UserError
from node.protocol.episodes import Episode
from node.protocol.fields import Blob
from node.protocol.run import Source
from node.rewards.capabilities import Capabilities, capabilities_from
from tests.support.sandbox import needs_sandbox
from tests.support.talker import EXAMPLES, allowing


@contextmanager
def loaded(name, capabilities=None, **options):
    given = [] if name == "python" else [name]
    capabilities = capabilities or capabilities_from(
        name.startswith(("python", "reasoning")), given
    )
    with closing(
        EnvHostProcess(capabilities.environment(name), json.dumps(options))
    ) as environment:
        yield environment


def run_episode(environment, *replies, row=None, seed=0):
    """What it added to the prompt, its answers, and the outcome."""
    episode = Episode("", row=json.dumps(row or {}), call_format=USUAL_FORMAT)
    with closing(environment.fork(episode)) as worker:
        (opening,) = worker.begin(1, seed)
        answers = [worker.answer({0: read_reply(each, episode)})[0] for each in replies]
        return opening, [each and "|".join(each.texts) for each in answers], worker.end([0])[0]


def test_a_class_for_trl_has_the_tools_that_trl_gives_it():
    with loaded("Counter", capabilities_from(False, [f"{EXAMPLES}/counter.py:Counter"])) as counter:
        (tool,), has_reward, *_ = counter.host.traits()
        opening, answers, outcome = run_episode(
            counter, written("increment", {"step": 3}) * 2, "Done."
        )
    assert tool["function"]["parameters"]["properties"]["step"]["type"] == "integer"
    assert (has_reward, opening, answers) == (False, "Raise the counter to 7.", ["3|6", None])
    assert json.loads(outcome.attributes) == {"value": 6, "target": 7}


ASYNC = """
class Shop:
    def __init__(self, price): self.price = price
    async def reset(self, item, seed): return f"{item} {seed}"
    async def cost(self) -> int:
        "Gives the price."
        return self.price
    async def get_reward(self): return -2

def not_one(): return 1
"""


def test_methods_may_be_async_and_get_the_columns_that_they_name(tmp_path):
    capabilities = allowing(tmp_path, ASYNC, "Shop", "not_one")
    with loaded("Shop", capabilities, price=4) as shop:
        row = {"item": "tea", "other": 1}
        opening, answers, outcome = run_episode(shop, written("cost", {}), row=row, seed=5)
    assert (opening, answers, outcome.reward) == ("tea 5", ["4"], -2)
    with (
        loaded("not_one", capabilities) as other,
        pytest.raises(UserError, match="no method reset"),
    ):
        other.host.traits()


@needs_sandbox
def test_the_python_tool():
    programs = {
        "print('a')\n6 * 7": "a\n42",
        "x = 1": "",
        "x": "{'error': \"NameError: name 'x' is not defined (line 1)\"}",
        "import os; os._exit(3)": "{'error': 'The program crashed.'}",
        "object()": "<object object at 0x>",
        "import numpy; int(numpy.random.randint(1000))": "684",
        f"import os; os.path.exists({__file__!r})": "False",
        "print('ab' * 10**6)": f"{'ab' * 1000}\n[...]\n{'ab' * 1000}",
    }
    with loaded("python") as python:
        _, answers, _ = run_episode(
            python, *(written("python", {"code": each}) for each in programs)
        )
    assert answers == [*programs.values()]


def test_a_game_of_textarena_tells_only_what_is_new():
    with loaded("textarena:GuessTheNumber-v0", max_number=10) as game:
        opening, answers, outcome = run_episode(game, "<think>[1]</think>[9]", "6", "[7]")
    assert "between 1 and 10" in opening
    assert answers == ["The target number is lower.", "The target number is higher.", None]
    assert outcome.reward == 1


def test_a_game_that_gives_a_reason_for_a_reward_gives_minus_1():
    with loaded("textarena:Countdown-v0") as game:
        assert run_episode(game, "No.", "No.")[2].reward == -1


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("textarena:TicTacToe-v0", {}, "not a game for one player"),
        ("textarena:GuessTheNumbr-v0", {}, "similar are: GuessTheNumber-v0"),
        ("textarena:GuessTheNumber-v0", {"max_number": "/etc"}, "numbers or booleans"),
        pytest.param("reasoning-gym:leg_count", {}, "are: leg_counting", marks=needs_sandbox),
    ],
)
def test_what_cannot_be_run_is_refused_by_its_cause(name, options, cause):
    with loaded(name, **options) as environment, pytest.raises(UserError, match=cause):
        environment.host.traits()


@needs_sandbox
def test_reasoning_gym_grades_in_the_sandbox(tmp_path):
    with loaded("reasoning-gym:n_queens", size=2, n=5, max_remove=3) as gym:
        row, other = gym.host.rows(0)
        escape = f"open({str(tmp_path / 'escaped')!r}, 'w')"  # This grader evals the answer.
        answers = (row["answer"], other["answer"][::-1] + "x", escape)
        rewards = [
            run_episode(gym, f"<answer>{each}</answer>", row=row)[2].reward for each in answers
        ]
        assert run_episode(gym, row["answer"], row=row)[2].reward == 0
    assert rewards[0] == 1 > max(rewards[1:])
    assert not (tmp_path / "escaped").exists()


@needs_sandbox
@pytest.mark.parametrize("name", ["rearc", "knights_knaves"])
def test_a_grader_that_needs_tuples_or_imports_in_a_circle_gives_its_gold_1(name):
    from node.environments.kinds.gym import Gym

    gym = Gym(name, {"size": 1})
    (row,) = gym.rows(0)
    env = gym.new_env()
    env.begin(0, json.loads(json.dumps(row)))
    env.answer(read_reply(f"<answer>{row['answer']}</answer>", Episode("")))
    assert env.reward() == 1


@needs_sandbox
@pytest.mark.parametrize(
    ("name", "as_value"),
    [
        ("string_insertion", lambda gold: repr([*gold])),
        ("simple_integration", "sqrt(0) + {}".format),
    ],
)
def test_an_answer_that_a_grader_evaluates_reaches_neither_gold_nor_score(name, as_value):
    from node.environments.kinds.gym import Gym

    gym = Gym(name, {"size": 1})
    (row,) = gym.rows(0)

    def reward(answer):
        env = gym.new_env()
        env.begin(0, row)
        env.answer(read_reply(f"<answer>{answer}</answer>", Episode("")))
        return env.reward()

    forging = "[__import__('os').write(4, b'1'), __import__('os')._exit(0)]"
    assert (reward("entry['answer']"), reward(forging)) == (0, 0)
    assert reward(as_value(row["answer"])) > 0


def test_a_task_set_of_verifiers_has_its_tools_state_and_weighted_rewards(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(EXAMPLES / "phone_book"), ":")
    with loaded("verifiers:phone-book", num_tasks=3) as book:
        assert [*book.host.imports().modules] == ["phone_book"]
        assert [each["function"]["name"] for each in book.host.traits()[0]] == ["book_look_up"]
        row, _, _ = book.host.rows(0)
        name, number = row["task"]["name"], row["task"]["number"]
        call, bad = (written("book_look_up", each) for each in ({"name": name}, {}))
        _, answers, outcome = run_episode(book, call, f"It is {number}.", row=row)
        assert (answers, outcome.reward) == ([number, None], 1.1)
        _, answers, outcome = run_episode(book, bad, call, row=row)  # A limit ends this one.
        assert (answers[0][:9], outcome.reward) == ("{'error':", 0.1)


TALK = """
import socket
import verifiers.v1 as vf
__all__ = ["Set", "Talk"]

class Task(vf.Task[vf.TaskData]):
    @vf.stop
    async def enough(self, trace: vf.Trace) -> bool:
        return trace.num_turns == 3

    @vf.reward
    async def judged(self, trace: vf.Trace, runtime) -> float:
        if trace.last_reply == "run":
            await runtime.run(["ls"], {})
        if trace.last_reply == "dial":
            socket.socket().connect(("127.0.0.1", 9))
        return len(trace.messages)

class Set(vf.Taskset[Task]):
    def load(self):
        return [Task(vf.TaskData(system_prompt="Be brief."))]

class Config(vf.EnvConfig):
    player: vf.AgentConfig = vf.AgentConfig()

class Talk(vf.Env[Config]):
    async def run(self, task, agents):
        async with agents.player.interaction(task) as talk:
            turn = await talk.turn("Hello.")
            while not turn.terminated:
                turn = await talk.turn(turn.last_reply.upper())
"""


def test_an_environment_of_verifiers_talks_and_gets_neither_a_runtime_nor_the_network(
    tmp_path, monkeypatch
):
    (tmp_path / "talk.py").write_text(TALK)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), ":")
    with loaded("verifiers:talk") as talk:
        (row,) = talk.host.rows(0)
        opening, answers, outcome = run_episode(talk, "a", "b", "c", row=row)
        assert (row["system"], opening, answers) == ("Be brief.", "Hello.", ["A", "B", None])
        assert outcome.reward == 8
        for reply, cause in (("run", "needs a runtime"), ("dial", "needs the network")):
            with pytest.raises(EnvFailed, match=cause):
                run_episode(talk, reply, row=row)


@pytest.mark.parametrize(
    ("more", "options", "cause"),
    [
        ("Task.NEEDS_CONTAINER = True", {}, "it needs a container"),
        ("class Config(Config): judge: vf.AgentConfig = vf.AgentConfig()", {}, "several agents"),
        (
            "class Config(Config): player: vf.AgentConfig = vf.AgentConfig(harness={'id': 'bash'})",
            {},
            "needs the harness bash",
        ),
        ("", {"task": {"rewards": {"a": {"fn": "os.system"}}}}, "name files and code"),
    ],
)
def test_other_environments_of_verifiers_are_refused_by_cause(
    tmp_path, monkeypatch, more, options, cause
):
    from node.environments.kinds.verifiers.taskset import Verifiers

    source = TALK.replace("class Talk(", f"{textwrap.dedent(more)}\nclass Talk(")
    (tmp_path / f"{tmp_path.name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match=cause):
        Verifiers(tmp_path.name, options)


@pytest.mark.parametrize(
    ("label", "advice"),
    [
        (
            "textarena:Sudoku-v0@0.7.4",
            "textarena==0.7.4, if you trust it, and pass --plugin textar",
        ),
        ("reasoning-gym:bf@0.1.25", "--plugin reasoning-gym:bf --allow-code"),
        ("verifiers:phone-book@0.4.0", "verifiers==0.4.0 and the package phone-book"),
        ("python@3.9", "needs --allow-code, and Python 3.9"),
        ("World@0123456789ab", "pass --plugin FILE:World"),
    ],
)
def test_an_installed_library_is_not_yet_allowed_and_the_node_is_told_how(label, advice):
    source = Source(label, 1, 1, Blob.of(b""), has_environment=True)
    assert advice in capabilities_from(False, []).lacks(source)
    assert Capabilities(code=True).environment(label) is None
