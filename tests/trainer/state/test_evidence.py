import json
import shutil
from itertools import count

import pytest
from msgspec.structs import replace

from node.errors import UserError
from node.proof.evidence import Evidence, ReplayResult, open_evidence
from node.protocol.fields import decode, encode
from node.protocol.findings import FEWEST_MARGINAL, Check, Finding
from tests.support.accusations import open_court
from trainer.pool.membership.trust import Trust
from trainer.pool.slashing import Strike
from trainer.state import evidence
from trainer.state import strikes as strike_files


@pytest.fixture
async def court(loopback, tiny):
    return await open_court(loopback, tiny)


def earlier(member, sent, report=None, is_first=False):
    return Strike(member, sent, report, slashes=False, is_first=is_first)


def slash(member, sent, report=None, is_first=False):
    member.slashed = "sequential: too many marginal groups"
    return Strike(member, sent, report, is_first=is_first)


async def replay(court, path=None):
    result, path = ReplayResult(), path or court.kept[-1]
    for item in await open_evidence(path):
        folder, checker = item.find_checkpoint(path, []), court.compute.checker
        (found,) = checker.validate(folder, [item.file], item.accusation.thresholds)
        result.add(item, item.of_the_accused(found))
    return result.outcome, result.marginal


async def slots_in(path):
    return [item.file.assignments[0].slot for item in await open_evidence(path)]


def checkpoints(folder):
    return {path.parent.name for path in folder.rglob("model.safetensors")}


def test_a_replay_asks_for_as_many_marginal_groups_as_the_sequential_test_does():
    trust = Trust()
    assert next(n for n in count(1) if trust.doubt(True) or trust.is_broken) == FEWEST_MARGINAL


async def test_verify_confirms_a_slash_whose_strikes_outlasted_restarts_and_their_policies(
    court, commands
):
    worker = court.worker
    for step, slots in enumerate([[0], [0], [0, 1], [0]], 1):
        await court.publish()
        await court.archive(earlier(worker, await court.submit(slots), is_first=step == 1))
    await court.publish()
    assert court.manifests[1] not in court.owner.checkpoints.whole()
    del court.owner.swarm.catalog.manifests[court.manifests[1]]
    assert court.kept == []
    await court.archive(slash(worker, await court.submit([0])))
    assert await replay(court) == ("fraud", 6)
    assert list((court.folder / ".strikes").iterdir()) == []

    lost, moved = (court.folder / "earlier" / each for each in court.manifests[1:3])
    shutil.rmtree(lost)
    result = commands.run(
        "node", "verify", *court.kept, "--model", moved.rename(moved.with_name("x")), "--json"
    )
    *findings, summary = map(json.loads, result.stdout.splitlines())
    assert [(each["step"], each["slot"], each["earlier"]) for each in findings] == [
        (2, 0, True), (3, 0, True), (3, 1, True), (4, 0, True), (5, 0, False),
    ]  # fmt: skip
    assert (result.returncode, summary["outcome"], summary["marginal"]) == (0, "fraud", 5)
    assert summary["missing"] == [lost.name]
    assert "the checkpoint of step 1 was not found" in result.stderr


async def test_a_group_counts_once_however_often_it_is_in_the_file(court):
    sent, again = await court.submit([0, 1]), await court.submit([1, 2])
    strikes = [earlier(court.worker, each) for each in (sent, sent, again)]
    await court.archive(*strikes, slash(court.worker, sent))
    assert await replay(court) == ("inconclusive", 3)


def test_a_strike_that_cannot_be_replayed_clears_nobody():
    (result := ReplayResult()).skip()
    assert result.outcome == "inconclusive"


async def test_a_validators_strikes_add_up_across_workers(court):
    validator, accusation = court.member(), Finding("fraud", Check.REWARD)
    sent = [await court.submit([0], by=court.member(), marginal=False) for _ in range(5)]
    *before, last = [(validator, each, court.report(validator, each, accusation)) for each in sent]
    await court.archive(*(earlier(*each) for each in before), slash(*last))
    assert await replay(court) == ("fraud", 5)


async def test_a_replay_checks_a_validators_witnesses_against_its_own(court):
    validator, sent = court.member(), await court.submit([0])
    made_up = b"".join(place.to_bytes(4) for place in range(64)) + bytes(2 * 64)
    report = court.report(validator, sent, Finding("accepted", witnesses=(made_up,) * 2))
    await court.archive(slash(validator, sent, report))
    assert await replay(court) == ("fraud", 0)


async def test_a_clean_record_forgets_earlier_strikes_and_a_second_slash_loses_no_file(court):
    worker, sent = court.worker, [await court.submit([slot]) for slot in range(5)]
    await court.archive(earlier(worker, sent[0]), earlier(worker, sent[1], is_first=True))
    await court.archive(*(slash(worker, each) for each in sent[2:]))
    names = [f"{worker.invite.key}{part}.evidence" for part in (".1", ".2", "")]
    assert [await slots_in(court.folder / name) for name in names] == [[1, 2], [3], [4]]
    assert court.kept == [court.folder / names[-1]] * 3


@pytest.mark.parametrize(
    "limit", ["MAX_EARLIER_STRIKES", "_MAX_STRIKES", "_MAX_STRIKES_SIZE", "MAX_EVIDENCE_SIZE"]
)
async def test_the_oldest_strikes_give_way_to_each_limit(court, monkeypatch, limit):
    worker, sent = court.worker, [await court.submit([slot]) for slot in range(4)]
    await court.archive(earlier(worker, sent[1]), earlier(worker, sent[2]))
    size = sum(path.stat().st_size for path in (court.folder / ".strikes").glob("*-*"))
    await court.archive(slash(worker, sent[3]))
    sizes = {"_MAX_STRIKES_SIZE": size, "MAX_EVIDENCE_SIZE": court.kept[0].stat().st_size}
    monkeypatch.setattr(
        evidence if hasattr(evidence, limit) else strike_files,
        limit,
        sizes[limit] + 200 if limit in sizes else 2,
    )
    await court.archive(*(earlier(worker, each) for each in sent[:3]), slash(worker, sent[3]))
    assert await slots_in(court.kept[-1]) == [1, 2, 3]


async def test_the_key_nearest_a_slash_keeps_its_checkpoints_beside_honest_keys_strikes(
    court, monkeypatch
):
    monkeypatch.setattr(evidence, "_EARLIER_CHECKPOINTS", 2)
    honest = court.member()
    court.worker.trust.score, honest.trust.score = 8.0, 1.0
    async with court.open_archive() as put:
        for member in (court.worker, honest, honest, honest):
            await put(earlier(member, await court.submit([0], by=member)))
            await court.publish()
    assert checkpoints(court.folder) == {court.manifests[0], court.manifests[3]}


async def test_an_owner_that_keeps_no_checkpoints_keeps_none_for_strikes(court):
    sent = await court.submit([0])
    await court.archive(earlier(court.worker, sent), slash(court.worker, sent), keep=0)
    assert checkpoints(court.folder) == set()


async def test_a_damaged_strike_is_left_out(court):
    worker, sent = court.worker, [await court.submit([slot]) for slot in range(3)]
    await court.archive(earlier(worker, sent[0]), earlier(worker, sent[1]))
    max((court.folder / ".strikes").glob("*-*")).write_bytes(b"damaged")
    await court.archive(slash(worker, sent[2]))
    assert await slots_in(court.kept[0]) == [0, 2]


async def test_another_keys_strikes_cannot_be_added_to_a_file(court):
    members = [court.worker, court.member()]
    await court.archive(*[slash(each, await court.submit([0], by=each)) for each in members])
    first, second = (decode(path.read_bytes(), Evidence) for path in court.kept)
    court.kept[0].write_bytes(encode(replace(first, earlier=(second,))))
    with pytest.raises(UserError, match="against another key"):
        await open_evidence(court.kept[0])


async def test_a_file_of_the_first_release_has_no_earlier_strikes_and_replays(court):
    await court.archive(slash(court.worker, await court.submit([0])))
    fields = decode(court.kept[0].read_bytes(), dict)
    del fields["earlier"]
    court.kept[0].write_bytes(encode(fields))
    assert await replay(court) == ("inconclusive", 1)
