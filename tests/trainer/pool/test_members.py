import pytest

from node.errors import Refused
from node.protocol.envelope import Key
from tests.support.bench import SIGNAL, Bench
from tests.support.waiting import refused


def test_a_subnet_has_only_so_many_admissions():
    bench = Bench(pool={"max_per_subnet": 2})
    first, _ = (bench.join(subnet="203.0.113.0/24") for _ in range(2))
    with refused("subnet-full"):
        bench.join(subnet="203.0.113.0/24")
    bench.join(key=first, subnet="203.0.113.0/24", sequence=2)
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
    worker = bench.join()
    bench.now += 46
    bench.join(key=worker)  # A replay of its last heartbeat.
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
    bench.open()
    bench.join(key=worker, sequence=2, rewards=())
    assert bench.submit(worker, 0, 0, SIGNAL) == "stale"


def test_unproven_keys_get_their_share_of_a_batch_while_proven_ones_wait():
    bench = Bench({"proven_after": 10}, groups_per_step=8)
    new, old = bench.join(), bench.join()
    bench.slots.allowed[0] = 20
    bench.submit(new, 0, 0, *[SIGNAL] * 9)
    bench.submit(old, 0, 0, *[SIGNAL] * 10)
    bench.judge()
    shares = [sum(r.key == new.public for r in bench.steps.take_batch()[0]) for _ in range(2)]
    assert shares == [2, 4]


@pytest.mark.parametrize("role", ["inference", "validator", "relay"])
def test_a_node_that_lacks_a_required_feature_is_told_to_upgrade_and_gets_no_work(role):
    bench, old = Bench(requires=("a", "b")), Key()
    with pytest.raises(Refused, match=r"^upgrade: this run requires b, .* upgrade intellect-node"):
        bench.join(role, old, features=("a", "c"))
    assert {slots for _, slots in bench.open().values()} == {0}
    with refused("not-invited"):
        bench.submit(old, 0, 0, SIGNAL)
    assert bench.member(bench.join(role, old, features=("b", "a")))
