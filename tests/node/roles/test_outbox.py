from msgspec.structs import replace

from node.errors import Refused
from node.proof.rollouts import Group
from node.protocol.pool import MAX_FILES_SIZE, Receipt
from node.protocol.run import OpenStep, Policy, Sampling
from node.protocol.tasks import largest_group
from node.roles.outbox import Outbox, is_passing

FIRST, SECOND, THIRD = (Policy(step, f"{step:064}") for step in range(3))
SAMPLING = Sampling(group_size=16, max_tokens=100, temperature=1.0)
TAKEN = Receipt("0" * 64, 0, "pending")


def new_outbox(capacity=4, sampling=SAMPLING):
    outbox = Outbox(sampling)
    outbox.capacity = capacity
    return outbox


def take(outbox, step, slots, policy=FIRST):
    outbox.take(lease := outbox.lease(OpenStep(step, policy), slots))
    return lease


def finish(outbox, lease, *slots):
    outbox.begin(lease.policy)
    for slot in slots:
        outbox.finish(lease, slot, Group(slot, (1,), (), ()))


def send(outbox, answer=TAKEN):
    """The step and the slots of the submission that is next."""
    if not (lease := outbox.sendable):
        return None
    groups = outbox.next_file(lease)
    submission = lease.submission(len(groups), "0" * 64)
    assert [group.slot for group in groups] == [*submission.slots]
    assert outbox.answered(submission, answer) == (answer is TAKEN)
    return submission.step, submission.slots


def test_groups_are_sent_as_they_finish_but_never_past_a_gap():
    lease = take(outbox := new_outbox(), 0, range(4))
    finish(outbox, lease, 1, 3)
    assert send(outbox) is None
    finish(outbox, lease, 0)
    assert not outbox.is_urgent
    assert [send(outbox), send(outbox)] == [(0, range(2)), None]
    finish(outbox, lease, 2)
    assert outbox.is_urgent
    assert (send(outbox), outbox.taken, outbox.policies) == ((0, range(2, 4)), {0: 4}, [])


def test_it_wants_slots_until_a_group_waits_for_the_engine():
    first = take(outbox := new_outbox(), 0, range(9))
    assert (first.slots, outbox.runs_low) == (range(4), True)
    take(outbox, 0, range(4, 6))
    finish(outbox, first, 2)
    assert not outbox.runs_low
    finish(outbox, first, 3)
    assert outbox.runs_low


def test_it_generates_no_more_than_two_leases_ahead_of_its_line():
    outbox, room = new_outbox(), []
    for slot in range(2):
        finish(outbox, take(outbox, 0, range(slot, slot + 1)), slot)
        room.append(outbox.has_room)
    send(outbox)
    assert [*room, outbox.has_room] == [True, False, True]


def test_the_engine_never_has_groups_of_two_policies():
    outbox = new_outbox()
    places = [(0, FIRST), (1, FIRST), (2, SECOND), (3, FIRST)]
    leases = [take(outbox, step, range(1), policy) for step, policy in places]
    assert outbox.begin(SECOND) == []
    assert outbox.begin(FIRST) == [(leases[0], [0]), (leases[1], [0])]
    for lease in leases[:2]:
        finish(outbox, lease, 0)
    assert (outbox.begin(FIRST), outbox.under_way) == ([], 0)
    assert outbox.begin(SECOND) == [(leases[2], [0])]


def test_the_next_policy_is_that_of_its_own_slots_or_else_of_the_next_opening():
    outbox, open_steps = new_outbox(), [OpenStep(0, FIRST), OpenStep(1, SECOND)]
    assert outbox.next_policy(open_steps) is None
    take(outbox, 0, range(1))
    assert (outbox.next_policy(open_steps[:1]), outbox.next_policy(open_steps)) == (None, SECOND)
    take(outbox, 2, range(1), THIRD)
    assert outbox.next_policy(open_steps) == THIRD


def test_long_groups_are_spread_over_files_that_the_owner_takes():
    sampling = replace(SAMPLING, max_tokens=32_000)
    lease = take(outbox := new_outbox(20, sampling), 0, range(20))
    finish(outbox, lease, *range(20))
    files = [slots for _, slots in iter(lambda: send(outbox), None)]
    assert [slot for slots in files for slot in slots] == [*range(20)]
    assert 1 < max(map(len, files)) <= MAX_FILES_SIZE / largest_group(sampling, 1) < 20


def test_busy_means_later():
    answers = [Refused("busy", ""), Refused("gap", ""), TAKEN]
    assert [*map(is_passing, answers)] == [True, False, False]


def test_after_a_loss_its_step_starts_again_from_the_owners_count_and_others_go_on():
    outbox = new_outbox(2)
    lost, under_way, other = (
        take(outbox, step, range(n, n + 1)) for step, n in [(0, 0), (0, 1), (1, 0)]
    )
    finish(outbox, lost, 0)
    send(outbox, Refused("gap", ""))
    finish(outbox, under_way, 1)
    finish(outbox, other, 0)
    assert [send(outbox), send(outbox)] == [(1, range(1)), None]
    assert (outbox.taken, outbox.losses) == ({1: 1}, 1)


def test_when_the_engine_dies_what_can_be_sent_is_kept_and_it_is_given_half_as_much():
    first = take(outbox := new_outbox(), 0, range(4))
    second = take(outbox, 0, range(4, 8))
    finish(outbox, first, 0, 2)
    finish(outbox, second, 4)
    outbox.shrink()
    outbox.give_up()
    assert [send(outbox), send(outbox), outbox.taken] == [(0, range(1)), None, {0: 1}]
    again = [take(outbox, 0, range(first, 9)) for first in (1, 3)]
    assert outbox.begin(FIRST) == [(again[0], [1, 2])]
