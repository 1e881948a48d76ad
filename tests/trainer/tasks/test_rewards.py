import json
import runpy
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from node.errors import UserError
from node.protocol.episodes import Outcome
from node.rewards.calling import TrainerState
from node.rewards.capabilities import capabilities_from
from node.rewards.inputs import DecodedGroup, GradingSpec
from node.rewards.pool import TimedOut
from node.rewards.scores import RewardFailed
from trainer.config import GradingConfig, SourceConfig
from trainer.model.starting_model import StartingModel
from trainer.tasks.rewards import owners_rewards
from trainer.tasks.sources import read_source

SCRIPT = Path(__file__).with_name("trl_script.py")
WEIGHTS = {"correct": 2.0, "brief": 0.25, "judged": 1.0, "tidy": -0.5}
ROWS = [
    {"prompt": [{"role": "user", "content": "1+2="}], "solution": "3", "level": 3},
    {"prompt": [{"role": "user", "content": "40="}], "solution": "", "level": 1},
]


@pytest.fixture
def scoring(tmp_path):
    """Gives a function from a row's number and some completions to their scores."""

    def start(code, rows=({"question": "q", "answer": 3},), rules=None, **keys):
        (tmp_path / "mine.py").write_text(code)
        (tmp_path / "a.json").write_text(json.dumps(rows))
        source = SourceConfig(source=str(tmp_path / "a.json"), **keys)
        capabilities = capabilities_from(False, [f"{tmp_path}/mine.py:{n}" for n in source.weights])
        found = [problem.grading_spec() for _, problem in read_source(source, 0, capabilities)]
        rewards = stack.enter_context(
            closing(owners_rewards([source], capabilities, rules or GradingConfig()))
        )
        return lambda texts, tokens=(), row=0: rewards.score(
            found[row], DecodedGroup(texts, tokens), TrainerState(0, 1)
        )

    with ExitStack() as stack:
        yield start


def test_a_trl_scripts_functions_give_the_totals_that_trl_gives(scoring, tmp_path, monkeypatch):
    """TRL trains one step. Its own completions are then graded here."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    seen = {}
    script = runpy.run_path(str(SCRIPT))
    model = StartingModel("tiny")
    model.tokenizer.chat_template = "{{ messages[0].content }}"

    def watch(prompts, completions, completion_ids, **_):
        seen.update(
            prompts=prompts, texts=[c[0]["content"] for c in completions], ids=completion_ids
        )
        return [None] * len(prompts)

    options = GRPOConfig(
        tmp_path / "trl",
        max_steps=1,
        num_generations=8,
        per_device_train_batch_size=16,
        max_completion_length=2,
        reward_weights=[*WEIGHTS.values(), 1.0],
        scale_rewards="none",
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        report_to="none",
        save_strategy="no",
    )
    functions = [*map(script.get, WEIGHTS), watch]
    trl = GRPOTrainer(
        str(model.folder),
        functions,
        options,
        Dataset.from_list(ROWS),
        processing_class=model.tokenizer,
    )
    trl.train()

    score = scoring(SCRIPT.read_text(), ROWS, rewards=WEIGHTS)
    ours = [
        score(
            seen["texts"][n : n + 8],
            seen["ids"][n : n + 8],
            int(seen["prompts"][n] == ROWS[1]["prompt"]),
        )
        for n in (0, 8)
    ]
    logged = trl.state.log_history[0]
    advantages = [total - sum(each.totals) / 8 for each in ours for total in each.totals]
    assert any(advantages)
    assert advantages == pytest.approx([*trl._logs["advantages"]], abs=1e-6)
    assert sum(sum(each.totals) for each in ours) / 16 == pytest.approx(logged["reward"], abs=1e-6)
    assert sum(each.result.metrics[0][1] for each in ours) / 2 == pytest.approx(logged["digits"])
    for name in WEIGHTS:
        part = [r for each in ours for r in each.result.parts[name] if r is not None]
        assert sum(part) / len(part) == pytest.approx(logged[f"rewards/{name}/mean"], abs=1e-6)


SOME = "def some(completions, **_): return [{'a': 4, 'b': 2}.get(c) for c in completions]"


@pytest.mark.parametrize("keys", [{"reward": "some"}, {"rewards": {"some": 1}}])
def test_none_is_no_score_and_no_advantage(scoring, keys):
    score = scoring(SOME, **keys)
    assert (score("abc").totals, score("abc").for_training) == ([4, 2, None], (4, 2, 3))
    assert score("cd").for_training == ()


def test_a_built_in_grader_is_one_part_among_others(scoring):
    scores = scoring(SOME, rewards={"math": 10, "some": 1})(["3", "a"])
    assert (scores.totals, scores.result.parts) == ([10, 4], {"math": [1, 0], "some": [None, 4]})


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "return json.loads('{')",
            r"JSONDecodeError: .*mine\.py, line 3, in f\), on .*a\.json, row 1",
        ),
        ("raise SystemExit(3)", r"SystemExit: 3 \(.*mine\.py, line 3"),
        ("return 1.0", "it must return a list"),
        ("return {0: 1.0}", "it must return a list"),
        ("return [1, 2]", "it returned 2 rewards for 1 completions"),
        ("return [float('inf')]", "a reward must be a number within"),
        ("os._exit(1)", r"failed on .*a\.json, row 1: .* exited \(1\)"),
    ],
)
@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_failure_names_the_exception_the_line_and_the_row(scoring, kind, body, message):
    score = scoring(f"import json, os\n{kind} f(**_):\n    {body}", reward="f")
    with pytest.raises(RewardFailed, match=message) as caught:
        score(["a"])
    assert not isinstance(caught.value, TimedOut)


def test_a_function_that_hangs_costs_one_group_and_an_edit_waits_for_a_restart(scoring, tmp_path):
    code = (
        "import time\ndef f(completions, **_):\n    time.sleep(int(completions[0]))\n    return [1]"
    )
    score = scoring(code, reward="f", rules=GradingConfig(timeout=1))
    (tmp_path / "mine.py").write_text("half an edit")
    with pytest.raises(TimedOut, match=r"ran past grading\.timeout = 1 s, on .*row 1"):
        score(["1000"])
    assert score(["0"]).totals == [1]


def test_no_process_grades_with_a_helper_that_was_edited_after_the_start(scoring, tmp_path):
    (helper := tmp_path / "helper.py").write_text("N = 1")
    code = "import helper, os\n"
    code += "def f(completions): return [helper.N if completions[0] else os._exit(1)]"
    score = scoring(code, reward="f")
    assert score(["a"]).totals == [1]
    helper.write_text("N = 2")
    assert score(["a"]).totals == [1]
    with pytest.raises(RewardFailed):
        score([""])
    with pytest.raises(UserError, match=r"helper\.py has been edited; start again"):
        score(["a"])


def test_an_environment_that_has_no_reward_gives_no_score_of_0(tmp_path):
    (tmp_path / "mine.py").write_text(f"{SOME}\nclass Mute:\n def reset(self): ...")
    capabilities = capabilities_from(False, [f"{tmp_path}/mine.py:{n}" for n in ("some", "Mute")])
    source = SourceConfig(environment="Mute", reward="some")
    spec = GradingSpec(0, "", "", '{"prompt": ""}')
    group = DecodedGroup("ac", outcomes=[Outcome()] * 2)
    with closing(owners_rewards([source], capabilities, GradingConfig())) as rewards:
        assert rewards.score(spec, group, TrainerState()).totals == [4, None]


def test_groups_are_graded_side_by_side_and_a_client_keeps_its_loop(scoring, tmp_path):
    """Each call waits until the other has begun."""
    code = f"""
import asyncio, pathlib
folder, loops = pathlib.Path({str(tmp_path)!r}), set()
async def f(completions, **_):
    loops.add(asyncio.get_running_loop())
    (folder / f"{{completions[0]}}.begun").touch()
    while len([*folder.glob("*.begun")]) < 2:
        await asyncio.sleep(0.01)
    return [len(loops)]
"""
    score = scoring(code, reward="f", rules=GradingConfig(timeout=30))
    with ThreadPoolExecutor(2) as threads:
        assert [each.totals for each in threads.map(score, ["a", "b"])] == [[1], [1]]
    assert score("a").totals == [1]
