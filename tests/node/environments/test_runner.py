"""Groups of the tiny model in real environments: made by a worker, and checked by a validator."""

import time
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from msgspec.structs import replace as replace_field

from node.compute.launch import start_compute
from node.errors import Refused
from node.proof.rollouts import read_groups, write_groups
from node.proof.thresholds import PROFILES
from node.protocol.chat import Frame
from node.protocol.episodes import Episode
from node.protocol.observations import Observation
from node.protocol.run import Source
from node.protocol.tasks import Assignment, GroupFile, Task
from sim.cheats.launch import start_behaviour
from tests.support.talker import allowing

ASKED = Frame("12", after="=")
SOURCE = """
import os, pathlib, random, time

class World:
    def reset(self, seed, mood="", folder=""):
        self.mood, self.folder, self.said = mood, pathlib.Path(folder), []
        if mood == "wordy":
            return "1" * 100
        return str(seed % 5) if mood != "deaf" else 1 / 0

    def step(self, reply):
        self.said.append(reply)
        if self.mood == "hangs":
            sum(range(10**15))
        if self.mood == "crashes":
            os._exit(1)
        if self.mood == "raises":
            {}["key"]
        if self.mood == "floods":
            return "1" * 3_000_000
        while self.mood == "waits" and not (self.folder / "go").exists():
            time.sleep(0.01)
        if self.mood == "rolls":
            return "".join(random.Random().choices("01234", k=4))
        if self.mood == "notes":
            (self.folder / "heard").touch()
        if self.mood == "spells":
            return "<eos>1"
        if len(self.said) < 3 or self.mood == "endless":
            return f"{random.randrange(5)}="

    def get_reward(self):
        if self.mood == "shrugs":
            return None
        return "1" if self.mood == "talks" else len("".join(self.said)) / 16
"""


class Run:
    def __init__(self, tiny, folder):
        self.folder, self.policy = folder, tiny.folder
        self.capabilities = allowing(folder, SOURCE, "World")
        self.label = self.capabilities.plugins[-1].label
        limits = {"group_size": 4, "max_tokens": 24, "max_turns": 4, "max_turn_tokens": 3}
        self.sampling = replace_field(tiny.sampling, **limits)
        source = Source(self.label, 1, 1, tiny.recipe.sources[0].index, has_environment=True)
        self.recipe = replace_field(
            tiny.recipe, sampling=self.sampling, sources=(source,), longest_prompt=9
        )
        self.compute = start_compute(self.recipe, None, self.capabilities)

    def work(self, *moods, timeout=60):
        rows = (f'{{"mood": "{mood}", "folder": "{self.folder}"}}' for mood in moods)
        episodes = (Episode(self.label, row=row, timeout=timeout, first_turn=ASKED) for row in rows)
        return [
            Assignment(0, n, Task((1, 2, 5), "", 3, episode=each), self.label, self.seeds(n))
            for n, each in enumerate(episodes)
        ]

    def seeds(self, slot):
        return tuple((slot + 3 << 32) + 2 * n for n in range(4))

    def make(self, work, **limits):
        sampling = replace_field(self.sampling, **limits)
        return self.compute.generator.make_groups(self.policy, work, sampling)

    def check(self, work, groups):
        files = [GroupFile(work, write_groups(groups))]
        return self.compute.checker.validate(self.policy, files, PROFILES["fp32"])[0]


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    return Run(tiny, tmp_path_factory.mktemp("world"))


def test_episodes_travel_whole_and_are_accepted(run):
    groups = run.make(work := run.work("", "", "endless"))
    assert [group.prompt for group in groups] == [(1, 2, n, 5) for n in (3, 4, 0)]
    turns = [{len(each.observations) + 1 for each in group.completions} for group in groups]
    assert turns == [{3}, {3}, {4}]
    assert all(each.outcome.is_truncated for each in groups[2].completions)
    for group in groups:
        # The global generator is each episode's own, so the samples are told the same.
        assert len({tuple(o.tokens for o in each.observations) for each in group.completions}) == 1
        said = [sum(token < 6 for token in each.tokens) / 16 for each in group.completions]
        assert [*group.rewards] == said
    assert read_groups(write_groups(groups), range(3), run.recipe) == groups
    assert [each.judgement for each in run.check(work, groups)] == ["accepted"] * 3


def test_a_built_in_grader_adds_its_reward_for_the_last_reply(run):
    (plain,) = run.make(work := run.work(""))
    digits = [
        "".join(str(t) if t < 5 else "=" * (t == 5) for t in c.last_reply)
        for c in plain.completions
    ]
    answer = next(text.split("=")[0] for text in digits if text[:1].isdigit())
    task = work[0].task
    task = replace_field(task, answer=answer, episode=replace_field(task.episode, grader="number"))
    (graded,) = run.make(work := [replace(work[0], task=task)])
    more = [a - b for a, b in zip(graded.rewards, plain.rewards, strict=True)]
    assert more == [text.split("=")[0] == answer for text in digits]
    assert [run.check(work, [each])[0].check for each in (graded, plain)] == ["", "environment"]


def test_an_observation_that_does_not_fit_ends_the_episode(run):
    (group,) = run.make(run.work("endless"), max_tokens=7, max_turns=9)
    assert all(each.outcome.is_truncated and 5 <= each.length <= 7 for each in group.completions)


def test_an_observation_has_no_special_token(run):
    (group,) = run.make(run.work("spells"))
    assert {o.tokens for each in group.completions for o in each.observations} == {(1,)}


@pytest.mark.parametrize(
    ("mood", "message"),
    [
        ("hangs", "gave no answer in 1 s"),
        ("crashes", "it crashed"),
        ("raises", "KeyError: 'key' (mine.py, line 18, in step)"),
        ("floods", "has 3000000 characters"),
        ("deaf", "ZeroDivisionError"),
        ("talks", "a reward must be a number or None, not '1'"),
        ("wordy", "a prompt of 103 tokens, and this run allows 9"),
    ],
)
def test_an_environment_that_fails_costs_its_group_and_nothing_else(run, mood, message):
    work = run.work("", mood, "", timeout=1 if mood == "hangs" else 60)
    work[::2] = run.work("", "", "")[::2]
    groups = read_groups(write_groups(run.make(work)), range(3), run.recipe)
    assert message in groups[1].failure
    assert [each.check for each in run.check(work, groups)] == ["", "environment-failed", ""]


def test_an_environment_may_give_no_score(run):
    work = run.work("shrugs")
    (group,) = read_groups(write_groups(run.make(work)), [0], run.recipe)
    assert (group.rewards, group.completions[0].outcome.reward) == ((), None)
    assert run.check(work, [group])[0].judgement == "accepted"


def test_a_slow_environment_does_not_hold_up_the_others(run):
    (generator := run.compute.generator).load(run.policy)
    ended, deadline = generator.advance([dict(enumerate(run.work("waits", "", "")))]), time.time()
    while len(ended) < 2 and time.time() < deadline + 50:
        ended |= generator.advance([])
    assert sorted(ended) == [1, 2]
    (run.folder / "go").touch()
    while len(ended) < 3:
        ended |= generator.advance([])
    assert not ended[0].failure


@pytest.mark.parametrize(
    ("behaviour", "finding"),
    [
        ("forged-observation", ("inconclusive", "environment")),
        ("cut-episode", ("inconclusive", "environment")),
        ("inflated-reward", ("inconclusive", "environment")),
        ("replayed-episode", ("fraud", "sampling")),
    ],
)
def test_a_cheat_is_found(run, behaviour, finding):
    cheat = start_behaviour(behaviour, run.recipe, None, run.capabilities).generator
    groups = cheat.fill(run.policy, work := run.work("", ""))
    assert [(each.judgement, each.check) for each in run.check(work, groups)] == [finding] * 2


def changed(group, **changes):
    first, *others = group.completions
    return replace(group, completions=(replace(first, **changes), *others))


def test_a_false_outcome_or_prompt_is_found(run):
    (group,) = run.make(work := run.work(""))
    outcome = group.completions[0].outcome
    other_seed = [replace(work[0], seeds=run.seeds(1))]
    for key, value in {"reward": 9.0, "tool_calls": 1, "attributes": "{}"}.items():
        forged = changed(group, outcome=replace_field(outcome, **{key: value}))
        assert run.check(work, [forged])[0].check == "environment"
    assert run.check(other_seed, [group])[0].judgement == "fraud"
    for forged in (replace(group, prompt=(1, 3, 3, 5)), changed(group, outcome=None)):
        assert run.check(work, [forged])[0].check == "assignment"


def test_a_turn_that_ends_in_the_wrong_place_is_fraud(run):
    (group,) = run.make(work := run.work(""))
    for after, fault in ((2, "ends early"), (4, "has a turn that is too long")):
        forged = changed(group, tokens=(1,) * 6, observations=(Observation(after, (5,)),))
        (finding,) = run.check(work, [forged])
        assert (finding.judgement, finding.detail) == ("fraud", f"sample 0 {fault}")


def test_replies_that_the_model_did_not_draw_never_reach_the_environment(run):
    (group,) = run.make(work := run.work("notes"))
    (run.folder / "heard").unlink()
    chosen = tuple((each + 1) % 5 if each < 5 else each for each in group.completions[0].tokens)
    assert run.check(work, [changed(group, tokens=chosen)])[0].judgement == "fraud"
    assert not (run.folder / "heard").exists()


def test_an_environment_that_rolls_dice_counts_against_nobody(run):
    findings = run.check(work := run.work(*["rolls"] * 3), run.make(work))
    assert [each.check for each in findings].count("unrepeatable") >= 2
    assert {each.judgement for each in findings} == {"inconclusive"}


@pytest.mark.parametrize(
    "observations",
    [
        [(0, (1,))],
        [(3, (1,))],
        [(2, (1,)), (1, (1,))],
        [(1, (1,)), (1, (1,))],
        [(1, (8,))],
        [(1, (1,) * 22)],
    ],
)
def test_observations_out_of_bounds_are_refused(run, observations):
    (group,) = run.make(run.work(""))
    group = changed(group, tokens=(1, 2, 3), observations=[Observation(*o) for o in observations])
    with pytest.raises(Refused, match="observation"):
        read_groups(write_groups([group]), [0], run.recipe)


@pytest.mark.parametrize("column", ["observations", "outcome"])
@pytest.mark.parametrize("junk", [b"\1", b"\1\0\0\0", b"\1\0\0\0\xff\xff\xff\xff", b"\x91" * 9000])
def test_junk_in_an_episodes_columns_is_refused(run, column, junk):
    table = pq.read_table(pa.BufferReader(write_groups(run.make(run.work("")))))
    table = table.set_column(table.column_names.index(column), column, pa.array([junk] * 4))
    pq.write_table(table, sink := pa.BufferOutputStream(), compression="none", use_dictionary=False)
    with pytest.raises(Refused):
        read_groups(bytes(sink.getvalue()), [0], run.recipe)


def test_a_run_without_episodes_takes_none(run, tiny):
    recipe = replace_field(run.recipe, sampling=replace_field(tiny.sampling, group_size=4))
    with pytest.raises(Refused, match="the run has no episodes"):
        read_groups(write_groups(run.make(run.work(""))), [0], recipe)
