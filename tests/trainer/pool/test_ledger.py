from node.protocol.envelope import RunKey
from node.protocol.ledger import Event
from tests.support.bench import OWNER, Bench
from trainer.pool.membership.ledger import Ledger


def with_ledger():
    bench, entries = Bench(), []
    key = RunKey(OWNER, bench.run.digest)
    return bench, Ledger(key, bench.pool, [], entries.append, lambda: bench.now), entries


def test_a_thousand_busy_members_cost_a_node_under_30_mb_a_day_and_lose_no_credit():
    bench, ledger, entries = with_ledger()
    members, turns = [bench.member(bench.join()) for _ in range(1000)], 480
    for turn in range(turns):
        bench.now += 30
        for number, member in enumerate(members):
            member.count(accepted=1, credit=500_000)
            member.last_seen = bench.now if (turn + number) % 3 else 0  # They come and go, too.
        ledger.seal(turn)
    kept = 2 * sum(len(entry.raw) for entry in entries)  # In its copy, and in its store.
    assert kept * 86400 / bench.now < 30e6
    ledger.seal(turns, force=True)
    events = [event for entry in entries for event in entry.body.events]
    assert sum(event.credit for event in events) == 1000 * turns * 500_000


def test_a_slash_and_a_pardon_do_not_wait_for_the_rest_of_a_large_pools_news():
    bench, ledger, entries = with_ledger()
    key, *_ = (bench.join().public for _ in range(1000))
    for act in (
        lambda: None,
        lambda: bench.slashing.ban(key, "why"),
        lambda: bench.pool.pardon(key),
    ):
        act()
        bench.wait(30)
        ledger.seal(0)
    told = [entry.body.events for entry in entries[1:]]
    assert told == [
        (Event("slashed", key, note="why"),),
        (Event("returned", key, note="pardoned", pardoned=True),),
    ]
