import pytest

from node.errors import Refused
from node.protocol.envelope import Key
from node.protocol.run import MAX_BANNED
from node.protocol.version import PROTOCOL
from tests.support.bench import SIGNAL, Bench
from tests.support.waiting import refused
from trainer.pool.membership import admission_limits


def test_a_subnet_has_only_so_many_admissions():
    bench = Bench(pool={"max_per_subnet": 2})
    first, _ = (bench.join(subnet="203.0.113.0/24") for _ in range(2))
    with refused("subnet-full"):
        bench.join(subnet="203.0.113.0/24")
    bench.join(key=first, subnet="203.0.113.0/24")
    bench.join(subnet="198.51.100.0/24")


def test_hardware_needs_bind_workers_and_not_relays():
    bench = Bench(pool={"min_gpu_memory_gib": 40})
    with refused("hardware"):
        bench.join()
    assert bench.member(bench.join("relay"))


def test_only_invited_keys_get_in():
    bench = Bench(pool={"invited": ((guest := Key()).public,)})
    with refused("not-invited"):
        bench.join()
    assert bench.member(bench.join(key=guest))


def test_a_member_dies_after_missed_beats_and_is_back_with_the_next():
    bench = Bench()
    worker = bench.join(sequence=1)
    bench.now += 46
    bench.join(key=worker, sequence=1)  # A replay of its last heartbeat.
    assert bench.pool.workers() == []
    bench.join(key=worker, sequence=2)
    assert bench.pool.workers() == [worker.public]


def test_a_key_that_is_started_twice_is_told_so_and_gets_in_once_its_twin_is_gone():
    bench = Bench()
    worker = bench.join(sequence=9)
    with refused("replayed"):
        bench.join(key=worker, sequence=3)
    bench.now += 46
    bench.join(key=worker, sequence=4)
    assert bench.pool.workers() == [worker.public]


def test_work_that_was_drawn_with_an_earlier_invite_is_stale_and_not_fraud():
    bench = Bench()
    worker = bench.join()
    bench.join(key=worker, rewards=())
    assert bench.submit(worker, 0, 0, SIGNAL) == "stale"


def test_unproven_keys_get_their_share_of_a_batch_while_proven_ones_wait():
    bench = Bench({"proven_after": 10}, groups_per_step=8)
    new, old = bench.join(), bench.join()
    bench.submit(new, 0, 0, *[SIGNAL] * 9)
    bench.submit(old, 0, 0, *[SIGNAL] * 10)
    bench.judge()
    shares = [sum(r.key == new.public for r in bench.steps.take_batch()[0]) for _ in range(2)]
    assert shares == [2, 4]


@pytest.mark.parametrize("role", ["inference", "validator", "relay"])
@pytest.mark.parametrize(("step", "who"), [(-1, "this machine"), (1, "the owner's machine")])
def test_a_node_of_another_protocol_hears_who_should_upgrade_and_gets_no_work(role, step, who):
    bench, other = Bench(), Key()
    with pytest.raises(Refused, match=f"^upgrade: .* upgrade intellect-node on {who}$"):
        bench.join(role, other, protocol=PROTOCOL + step)
    with refused("not-invited"):
        bench.submit(other, 0, 0, SIGNAL)
    assert not bench.member(bench.join(role, other)).slashed


@pytest.mark.parametrize("limit", ["pool", "subnet"])
def test_dead_keys_make_room_and_lose_nothing(monkeypatch, limit):
    monkeypatch.setattr(admission_limits, "MAX_MEMBERS", 4 if limit == "pool" else 100)
    bench, subnet = Bench(pool={"max_per_subnet": 3}), "203.0.113.0/24" * (limit == "subnet")
    idle, earner, _ = (bench.join(subnet=subnet) for _ in range(3))
    bench.train(earner)
    salt = bench.member(idle).invite.salt
    with refused(f"{limit}-full"):
        bench.join(subnet=subnet)
    bench.now += 46
    bench.join("validator", bench.validator)
    for _ in range(2):
        bench.join(subnet=subnet)
    assert (idle.public in bench.pool.members, bench.totals(earner).credit) == (False, 12)
    assert bench.member(bench.join(key=idle, subnet=subnet)).invite.salt == salt


def test_a_slashed_key_goes_on_counting_against_its_subnet_until_it_is_pardoned():
    bench = Bench(pool={"max_per_subnet": 1})
    bench.slashing.ban((cheat := bench.join(subnet="a")).public, "banned")
    bench.now += 46
    with refused("subnet-full"):
        bench.join(subnet="a")
    bench.pool.pardon(cheat.public)
    assert bench.member(bench.join(subnet="a"))


def test_a_slashed_keys_invite_expires_when_the_head_stops_listing_its_ban():
    bench = Bench()
    first, honest, *others = (bench.member(bench.join()) for _ in range(2 + MAX_BANNED))
    held = bench.pool.invite_to_send(first)
    for member in (first, *others):
        assert bench.pool.invites_from == 0
        bench.slashing.ban(member.invite.key, "banned")
    sent = [bench.pool.invite_to_send(each) for each in (first, honest)]
    assert [each.bans >= bench.pool.invites_from for each in (held, *sent)] == [False, False, True]
