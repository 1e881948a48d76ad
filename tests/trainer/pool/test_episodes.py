"""What the owner makes of episodes that failed, or that a replay did not confirm."""

import random

import pytest
from msgspec.structs import replace

from node.proof.rollouts import Completion, Group
from node.protocol.episodes import Outcome
from node.protocol.findings import Check, Finding
from node.protocol.observations import Observation
from tests.support.bench import SIGNAL, Bench
from tests.support.network import RECIPE
from trainer.pool.mismatches import FIRST_ROW, LATER_ROW

EPISODES = replace(
    RECIPE,
    sampling=replace(RECIPE.sampling, max_turns=4),
    sources=(replace(RECIPE.sources[0], reward="World@1", has_environment=True),),
)
DIFFERS = Finding("inconclusive", Check.ENVIRONMENT, "sample 0 has 'a'")


class Hearing:
    def __init__(self):
        self.bench, self.slot = Bench(recipe=EPISODES, groups_per_step=10_000), 0
        self.worker = self.bench.join()

    def is_slashed_by(self, finding):
        self.bench.submit(self.worker, 0, self.slot, SIGNAL)
        self.slot += 1
        return bool(self.bench.judge(find=lambda _: finding))


@pytest.mark.parametrize(("agreed", "row"), [(0, FIRST_ROW), (1, LATER_ROW)])
def test_only_an_unbroken_row_of_mismatches_slashes(agreed, row):
    hearing = Hearing()
    findings = [Finding("accepted")] * agreed + [DIFFERS] * row
    assert [*map(hearing.is_slashed_by, findings)] == [False] * (agreed + row - 1) + [True]
    assert hearing.bench.totals(hearing.worker).accepted == agreed


@pytest.mark.parametrize(
    "other", [Finding("accepted"), Finding("inconclusive", Check.UNREPEATABLE)]
)
def test_an_environment_that_differs_in_half_the_groups_slashes_nobody(other, caplog):
    hearing, rng = Hearing(), random.Random(0)
    assert not any(hearing.is_slashed_by(rng.choice((other, DIFFERS))) for _ in range(600))
    assert "the validator's environment gave something else: sample 0 has 'a'" in caplog.text
    assert len(caplog.records) < 10


def test_a_failed_group_is_told_of_and_only_the_models_tokens_earn_credit(caplog):
    bench = Bench(recipe=EPISODES)
    sample = Completion((1, 2, 3), (), (Observation(1, (4,) * 9),), Outcome(0, 2, 1, True))
    groups = [Group(n, (1,), (sample,) * 2, SIGNAL) for n in range(3)]
    groups[1] = Group(1, (), (), (), failure="it crashed")
    bench.hand_in(worker := bench.join(), 0, groups)
    bench.judge()
    assert "dropped a group of node: environment-failed: it crashed" in caplog.text
    assert "it crashed" in bench.member(worker).receipts[bench.last.digest].reason
    totals, (_, figures) = bench.totals(worker), bench.steps.take_batch()
    assert (totals.accepted, totals.rejected, totals.credit) == (2, 1, 12)
    names = ("turns", "tool_calls", "tool_errors", "truncated", "observation_tokens")
    assert [figures[name] for name in names] == [2, 2, 1, 1, 9]
    assert figures["environment_failures"] == pytest.approx(1 / 3)
