from dataclasses import replace

import numpy as np
import pytest
from msgspec.structs import replace as replace_field

from node.proof import polynomial
from node.proof.audit import audit, check_witnesses
from node.proof.rollouts import Completion, read_groups, write_groups
from node.proof.thresholds import PROFILES
from node.protocol.findings import Check, Finding
from node.protocol.tasks import GroupFile
from node.protocol.thresholds import Limits, Thresholds
from sim.cheats.workers import QuantisedWeights

FP32 = PROFILES["fp32"]


def find(tiny, group, certified, thresholds=FP32):
    parquet = write_groups([group if certified else group.without_proofs()])
    file = GroupFile(tiny.assignments([group.slot]), parquet, certified, wants_witnesses=certified)
    return tiny.compute.checker.validate(tiny.folder, [file], thresholds)[0][0]


@pytest.fixture(scope="module")
def honest_work(tiny):
    """A group, and what an uncertified and a certified validator find in it."""
    (group,) = tiny.groups([0])
    return group, find(tiny, group, certified=False), find(tiny, group, certified=True)


def audited(tiny, group, claimed, certified, thresholds=FP32):
    result = audit(group, claimed, certified, tiny.recipe.model.width, thresholds)
    return result.judgement, result.check


def top_values(witness):
    return polynomial.read_witness(witness, len(witness) // 6)


def with_last_proofs(group, proofs):
    pairs = zip(group.completions, proofs, strict=True)
    changed = [Completion(each.tokens, (*each.proofs[:-1], proof)) for each, proof in pairs]
    return replace(group, completions=tuple(changed))


def test_proofs_that_pass_as_a_whole_but_are_wrong_at_the_end_do_not_frame_a_validator(tiny):
    # A group's mean is over all its chunks, and that of its witnesses over the last ones alone.
    long = replace_field(tiny.sampling, max_tokens=64, stop=frozenset())
    (work,) = tiny.assignments([0])
    checker = tiny.compute.checker
    rules = Thresholds(Limits(8, 1, 0.45, 0.01, 1e-5), FP32.gross)

    def judged(group):
        return checker.judge(tiny.folder, [(work, group)], rules, long, witnessed=[0])[0]

    (group,) = tiny.compute.generator.make_groups(tiny.folder, [work], long)
    claimed = judged(group.without_proofs())
    tops = map(top_values, claimed.witnesses)
    skewed = with_last_proofs(
        group, [polynomial.encode(top.indices[None], top.bits[None] ^ 1)[0] for top in tops]
    )
    assert judged(skewed).judgement == "accepted"
    assert check_witnesses(skewed, claimed, tiny.recipe.model.width, rules).judgement == "fraud"
    assert audited(tiny, skewed, claimed, judged(skewed), rules)[0] == "accepted"


@pytest.mark.parametrize("proof", [b"\xff\xd9" * 129, bytes(258)], ids=["wrong", "malformed"])
@pytest.mark.parametrize("gives_witnesses", [True, False], ids=["with witnesses", "without"])
def test_no_proof_has_a_say_in_an_audit(tiny, honest_work, proof, gives_witnesses):
    group, claimed, certified = honest_work
    certified = certified if gives_witnesses else replace_field(certified, witnesses=())
    forged = with_last_proofs(group, [proof] * 8)
    assert check_witnesses(group, claimed, tiny.recipe.model.width, FP32).judgement == "accepted"
    assert check_witnesses(forged, claimed, tiny.recipe.model.width, FP32).judgement == "fraud"
    for found in (certified, find(tiny, forged, certified=True)):
        assert audited(tiny, forged, claimed, found)[0] == "accepted"


def test_witnesses_that_differ_from_the_certified_ones_are_fraud(tiny, honest_work):
    group, honest, certified = honest_work
    tops = list(map(top_values, honest.witnesses))
    for made_up in (
        [polynomial.pack_witness(top.indices, top.bits ^ 0x40) for top in tops],
        [polynomial.pack_witness(top.indices + 10**6, top.bits) for top in tops],
    ):
        claimed = replace_field(honest, witnesses=tuple(made_up))
        assert audited(tiny, group, claimed, certified) == ("fraud", "witness")
        unwitnessed = replace_field(certified, witnesses=())
        assert audited(tiny, group, claimed, unwitnessed)[0] == "accepted"


def test_a_validator_in_league_with_a_worker_is_caught_although_only_the_proofs_fail(tiny):
    parquet = tiny.file_from(tiny.as_a(QuantisedWeights), tiny.assignments(range(4)))
    groups = read_groups(parquet, range(4), tiny.recipe)
    group = next(each for each in groups if find(tiny, each, True).check == "toploc")
    honest = find(tiny, group, certified=False)
    certified = find(tiny, group, certified=True)
    echoed = []
    for top, each in zip(map(top_values, honest.witnesses), group.completions, strict=True):
        proof = np.frombuffer(each.proofs[-1], ">u2").astype(np.int64)[None]
        bits = polynomial._evaluate(proof[:, 1:], top.indices[None] % proof[:, :1])[0]
        echoed.append(polynomial.pack_witness(top.indices, bits))
    claimed = Finding("accepted", witnesses=tuple(echoed))
    assert check_witnesses(group, claimed, tiny.recipe.model.width, FP32).judgement == "accepted"
    assert audited(tiny, group, claimed, certified) == ("fraud", "witness")
    assert audited(tiny, group, honest, certified)[0] == "accepted"


@pytest.mark.parametrize("witnesses", [(), (bytes(768),) * 8, (b"short",) * 8])
def test_missing_or_malformed_witnesses_are_proof_by_themselves(tiny, honest_work, witnesses):
    group = honest_work[0]
    claimed = Finding("accepted", witnesses=witnesses)
    assert audited(tiny, group, claimed, Finding("accepted")) == ("fraud", "witness")


def test_a_failure_of_either_machine_is_nobodys_fault(tiny, honest_work):
    group, honest, certified = honest_work
    failed = Finding("inconclusive", Check.ENGINE)
    assert audited(tiny, group, failed, certified)[0] == "accepted"
    assert audited(tiny, group, honest, failed)[0] == "accepted"


def test_a_margin_that_a_worker_put_between_close_thresholds_blames_no_validator(tiny, honest_work):
    group, approval, _ = honest_work
    close = Thresholds(Limits(8, 1, 1, 1.0, 1.0), Limits(8, 1, 1, 1.1, 3.0))
    accusation = Finding("fraud", Check.SAMPLING)

    def against(claimed, judgement, margin):
        statistics = {"worst_margin": margin, "mean_margin": 0.0}
        check = Check.SAMPLING if judgement == "fraud" else Check.NONE
        certified = Finding(judgement, check, statistics=statistics)
        return audited(tiny, group, claimed, certified, close)[0]

    assert [against(approval, "fraud", margin) for margin in (1.2, 2.1)] == ["accepted", "fraud"]
    assert [against(accusation, "accepted", each) for each in (0.9, 0.0)] == ["accepted", "fraud"]


def test_a_validator_with_proofs_gives_witnesses_only_for_the_files_that_want_them(tiny):
    broken, *groups = tiny.groups(range(3))
    groups.insert(0, replace(broken, prompt=(4, 4, 5)))
    files = [
        GroupFile(tiny.assignments([group.slot]), write_groups([group]), wants_witnesses=wanted)
        for group, wanted in zip(groups, (True, False, True), strict=True)
    ]
    findings = tiny.compute.checker.validate(tiny.folder, files, FP32)
    assert [len(finding.witnesses) for (finding,) in findings] == [0, 0, 8]
