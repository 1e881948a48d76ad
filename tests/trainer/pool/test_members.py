from node.protocol.envelope import Key
from tests.support.desk import SIGNAL, Desk
from tests.support.waiting import refused


def test_a_subnet_has_only_so_many_admissions():
    desk = Desk(pool={"max_per_subnet": 2})
    first, _ = (desk.join(subnet="203.0.113.0/24") for _ in range(2))
    with refused("subnet-full"):
        desk.join(subnet="203.0.113.0/24")
    desk.join(key=first, subnet="203.0.113.0/24", sequence=2)
    desk.join(subnet="198.51.100.0/24")


def test_hardware_needs_bind_workers_and_not_relays():
    desk = Desk(pool={"min_gpu_memory_gib": 40})
    with refused("hardware"):
        desk.join()
    assert desk.member(desk.join("relay"))


def test_only_invited_keys_get_in():
    desk = Desk(pool={"invited": ((guest := Key()).public,)})
    with refused("not-invited"):
        desk.join()
    assert desk.member(desk.join(key=guest))


def test_a_member_dies_after_missed_beats_and_is_back_with_the_next():
    desk = Desk()
    worker = desk.join()
    desk.now += 46
    desk.join(key=worker)  # A replay of its last heartbeat.
    assert desk.intake.pool.workers() == []
    desk.join(key=worker, sequence=2)
    assert desk.intake.pool.workers() == [worker.public]


def test_a_key_that_is_started_twice_is_told_so_and_gets_in_once_its_twin_is_gone():
    desk = Desk()
    worker = desk.join(sequence=9)
    with refused("replayed"):
        desk.join(key=worker, sequence=3)
    desk.now += 46
    desk.join(key=worker, sequence=4)
    assert desk.intake.pool.workers() == [worker.public]


def test_work_that_was_drawn_with_an_earlier_invite_is_stale_and_not_fraud():
    desk = Desk()
    worker = desk.join()
    desk.open()
    desk.join(key=worker, sequence=2, rewards=())
    assert desk.submit(worker, 0, 0, SIGNAL) == "stale"


def test_unproven_keys_get_their_share_of_a_batch_while_proven_ones_wait():
    desk = Desk({"proven_after": 10}, groups_per_step=8)
    new, old = desk.join(), desk.join()
    desk.intake.slots.allowed[0] = 20
    desk.submit(new, 0, 0, *[SIGNAL] * 9)
    desk.submit(old, 0, 0, *[SIGNAL] * 10)
    desk.judge()
    shares = [sum(r.key == new.public for r in desk.intake.take_batch()[0]) for _ in range(2)]
    assert shares == [2, 4]
