"""A token that rounding sends to another expert slashes nobody, and no forgery passes for one."""

import pytest
from msgspec.structs import replace

from node.engines.replay import measure
from node.proof.calibration import suggest
from node.proof.thresholds import PROFILES, judge
from node.protocol.findings import Check
from tests.support.bench import Bench
from tests.support.honest import Worker, surveyed, whole_model
from tests.support.network import RECIPE

GROUPS = 12
DENSE = PROFILES["fp32"]
MIXTURE = replace(DENSE, mixture=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    def sharpen(weights):
        """Routers that all but tie, before experts that differ much."""
        for name, weight in weights.items():
            if name.endswith("mlp.gate.weight"):
                weight.copy_(weight[0] + weight / 100)

    path = tmp_path_factory.mktemp("mixture")
    return whole_model("qwen3_moe", path, sharpen, norm_topk_prob=True)


@pytest.fixture(scope="module")
def work(folder):
    """Honest groups, and how a validator that rounds otherwise measures them, and how a third."""
    worker = Worker(folder, "bf16")
    assigned = worker.groups(GROUPS, 2, 16)
    models = (Worker(folder, "fp32").engine.model, worker.engine.model)
    return assigned, *(measure(each, assigned, 1.0, range(GROUPS)) for each in models)


def finder(measured, thresholds):
    def find(group):
        own = measured[group.slot]
        found = judge(own.statistics, group.token_count, thresholds)
        return replace(found, witnesses=tuple(each for _, each in sorted(own.witnesses.items())))

    return find


def staffed(assigned, thresholds):
    recipe = replace(RECIPE, model=replace(RECIPE.model, width=32))
    bench = Bench({"thresholds": thresholds}, recipe=recipe, groups_per_step=200)
    worker, uncertified = bench.join(), bench.join("validator")
    bench.hand_in(worker, 0, [group for _, group in assigned])
    return bench, worker, uncertified


def test_an_honest_worker_loses_its_groups_but_is_not_slashed(work):
    assigned, certified, _ = work
    for thresholds, is_slashed in ((DENSE, True), (MIXTURE, False)):
        bench, worker, _ = staffed(assigned, thresholds)
        assert bench.judge(find=finder(certified, thresholds)) == [worker.public] * is_slashed
    member = bench.member(worker)
    assert (member.totals.accepted, member.totals.rejected, member.trust.score) == (0, GROUPS, 0)
    assert [each.reason.partition(":")[0] for each in member.receipts.values()] == [Check.ROUTING]


@pytest.mark.parametrize("worker_passes", [True, False])
def test_an_uncertified_validator_whose_witnesses_differ_earns_nothing_and_is_not_slashed(
    work, worker_passes
):
    assigned, certified, other = work

    def approving(measured):
        return lambda group: replace(
            finder(measured, DENSE)(group), judgement="accepted", check=Check.NONE
        )

    for thresholds, is_slashed in ((DENSE, True), (MIXTURE, False)):
        bench, _, uncertified = staffed(assigned, thresholds)
        bench.judge(by=uncertified, find=approving(other))
        find = approving(certified) if worker_passes else finder(certified, thresholds)
        assert (uncertified.public in bench.judge(find=find)) == is_slashed
    member = bench.member(uncertified)
    assert (member.totals.credit, member.totals.rejected) == (0, GROUPS)
    assert (member.trust.score, member.trust.passed) == (0, 0)


def test_calibrated_thresholds_accept_honest_groups_and_drop_planted_ones(tmp_path):
    folder = whole_model("qwen3_moe", tmp_path)
    thresholds, worker = suggest(surveyed(folder, "fp32", 4, 34)), Worker(folder, "fp32")
    assert thresholds.mixture is True
    assert thresholds.noise.worst_margin > DENSE.noise.worst_margin
    honest = worker.groups(4, 4, 32)
    assigned = [*honest, *(worker.planted(*each) for each in honest)]
    found = [judge(*each, thresholds) for each in worker.statistics(assigned)]
    expected = [("accepted", "")] * 4 + [("inconclusive", Check.ROUTING)] * 4
    assert [(each.judgement, each.check) for each in found] == expected
