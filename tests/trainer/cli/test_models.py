import itertools
import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from node.errors import GaveUp
from tests.support.damage import DAMAGE
from tests.support.folders import CASES
from tests.support.offline import offline as offline
from trainer.cli import filtering
from trainer.cli.models import pass_at
from trainer.tasks.problem import Problem


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.mark.parametrize("k", [1, 2, 5])
def test_pass_at_k_is_the_mean_over_every_choice_of_k_samples(k):
    rewards = [0, 1, 0, 0, 1, 0]
    choices = [any(each) for each in itertools.combinations(rewards, k)]
    assert pass_at(k, rewards) == pytest.approx(sum(choices) / len(choices))


def test_filter_by_column_keeps_the_papers_band(offline):
    rates = ["0", "0.125", "25%", "0.5", "0.51"]
    table = "".join(f"q{n},{n},{rate}\n" for n, rate in enumerate(rates))
    (offline.folder / "a.csv").write_text("question,answer,Solve Rate\n" + table)
    command = ("filter", "a.csv", "--column", "solve_rate", "--out", "kept.jsonl")
    assert "3 kept, 1 too hard, 1 too easy" in offline.run(*command)
    kept = offline.json("tasks", "kept.jsonl")
    assert [each["answer"] for each in kept] == ["1", "2", "3"]
    (offline.folder / "a.csv").write_text("question,answer,solve_rate\nq,1,25\n")
    assert "line 2: 'solve_rate' is '25'" in offline.mistake(*command)
    assert len((offline.folder / "kept.jsonl").read_text().splitlines()) == 3
    (offline.folder / "kept.jsonl").write_text("mine")
    assert "filter did not write it" in offline.mistake(*command)


def test_filter_samples_again_only_what_it_had_not_finished(tmp_path):
    tasks = [(("", {"n": n}), Problem(str(n), "1", "math")) for n in range(70)]
    firsts, journal = [], tmp_path / "journal"

    def rate(settings):
        def sample(problems, first):
            firsts.append(first)
            return [[int(each.question) % 2, 0] for each in problems]

        return filtering.rates_from_model(tasks, sample, settings, journal)

    list(itertools.islice(rate("a"), 40))
    journal.write_bytes(journal.read_bytes()[:-9])
    assert [each for _, each in rate("a")] == [0, 0.5] * 35
    assert firsts == [0, 32, 32, 64]
    next(rate("another model"))
    assert firsts[-1] == 0


def test_filter_takes_a_task_with_no_score_for_neither_hard_nor_easy(tmp_path):
    tasks, out = [(("", {}), Problem(str(n), "1", "math")) for n in range(3)], tmp_path / "kept"

    def counts(*scores):
        rated = filtering.rates_from_model(tasks, lambda *_: scores, scores, tmp_path / "journal")
        return filtering.write_kept(rated, 0.1, 0.5, out)

    found = counts([], [1, 0], None)
    assert found == {"kept": 1, "too_hard": 0, "too_easy": 0, "too_long": 1, "unscored": 1}
    with pytest.raises(GaveUp, match="no sample of any task got a score"):
        counts([], [], None)
    assert len(out.read_text().splitlines()) == 1


def test_eval_leaves_out_what_has_no_score_and_fails_if_that_is_all(commands):
    (commands.folder / "mine.py").write_text(
        "def mine(kind): return [None, -2, float('nan'), 1] if kind[0] == 'some' else [None] * 4"
    )
    (commands.folder / "a.csv").write_text("question,kind\n1=,some\n2=,none\n")
    (commands.folder / "b.csv").write_text("question,kind\n2=,none\n")
    options = ("--plugin=mine.py:mine", "--max-tokens=1", "--samples=4", "--no-chat", "--json")
    result = commands.run("trainer", "eval", "tiny", "--tasks=a.csv", "--tasks=b.csv", *options)
    (found,) = lines(result.stdout)
    names = ("count", "unscored", "mean_reward", "pass@1", "pass@4")
    assert [found[name] for name in names] == [1, 6, -0.5, 0.5, 1]
    assert (result.returncode, "no sample of b.csv got a score" in result.stderr) == (1, True)


def test_filter_passes_over_the_damaged_lines_of_its_journal(tmp_path):
    tasks = [(("", {}), Problem(str(n), "1", "math")) for n in range(96)]
    firsts, journal = [], tmp_path / "journal"

    def sample(problems, first):
        firsts.append(first)
        return [[1, 0] for _ in problems]

    list(filtering.rates_from_model(tasks, sample, "", journal))
    good, short, odd = lines(journal.read_text())
    notes = [short | {"rates": [0.5]}, odd | {"rates": ["x"] * 32}, good]
    journal.write_bytes(
        b"\n".join([*DAMAGE.values(), *(json.dumps(n).encode() for n in notes), b""])
    )
    assert [rate for _, rate in filtering.rates_from_model(tasks, sample, "", journal)] == [
        0.5
    ] * 96
    assert firsts == [0, 32, 64, 32, 64]


def test_filter_by_model_keeps_what_is_sometimes_solved(offline):
    rows = [{"question": f"{n}123=", "answer": answer} for n in range(5) for answer in "1999"]
    (offline.folder / "a.json").write_text(json.dumps(rows))
    options = ("--model", "tiny", "--reward", "number", "--max-tokens", 1, "--samples", 32)
    shown = offline.run("filter", "a.json", "--out", "kept", "--low", 0.01, *options)
    assert "5 kept, 15 too hard" in shown
    assert {row["answer"] for row in lines((offline.folder / "kept").read_text())} == {"1"}


def test_filter_forgets_its_progress_when_the_weights_or_a_rewards_helper_change(offline, caplog):
    model = shutil.copytree(CASES / "turn-end", offline.folder / "model")
    (offline.folder / "a.csv").write_text("question\nq\n")
    (offline.folder / "mine.py").write_text("from helper import mine")
    options = ("--model", "model", "--plugin", "mine.py:mine", "--max-tokens", 2, "--samples", 2)

    def is_sampled(rewards):
        caplog.clear()
        (offline.folder / "helper.py").write_text(f"def mine(**_): return {rewards}")
        shown = offline.run("filter", "a.csv", "--out", "kept", *options)
        assert f"{int(rewards == [0, 1])} kept" in shown
        return "sampled 1 tasks" in caplog.text

    assert [is_sampled([0, 1]), is_sampled([0, 1]), is_sampled([1, 1])] == [True, False, True]
    weights = load_file(model / "model.safetensors")
    save_file({name: each * 2 for name, each in weights.items()}, model / "model.safetensors")
    assert is_sampled([1, 1])


def test_eval_sets_models_side_by_side_on_several_sets(offline, tiny):
    sets = ("--tasks", "tiny", "--tasks", "tiny-long", "--held-out", 50)
    results = offline.json("eval", "tiny", tiny.folder, *sets)
    base, _, rounded, _ = results
    assert [(each["tasks"], each["count"]) for each in results[:2]] == [
        ("tiny", 50),
        ("tiny-long", 50),
    ]
    assert 0.08 < base["pass@1"] < 0.17 < 0.5 < base["pass@8"] < 0.8  # Chance: 1 token in 8.
    assert base["mean_reward"] == pytest.approx(base["pass@1"])
    assert rounded["pass@1"] == pytest.approx(base["pass@1"], abs=0.01)
