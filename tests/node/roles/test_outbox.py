from node.errors import Refused
from node.protocol.envelope import Key
from node.protocol.pool import Receipt, Submission
from node.protocol.run import Opening, Policy
from node.roles.outbox import Outbox

POLICY = Policy(0, "0" * 64)


def add(outbox, step, first):
    slate = outbox.slate(Opening(step, POLICY, first + 1), first, 8)
    return lambda: outbox.add(
        slate, Key().sign(Submission(step, POLICY.manifest, first, 1, "0" * 64, ())), b""
    )


def places(outbox):
    return [(each.body.step, each.body.first_slot) for each, _ in outbox.unsent]


def test_busy_means_later():
    add(outbox := Outbox(), 0, 0)()
    assert not outbox.answered(Refused("busy", ""))
    assert places(outbox) == [(0, 0)]
    assert outbox.answered(Receipt("0" * 64, 0, "pending"))
    assert (places(outbox), outbox.made) == ([], {0: 1})


def test_after_a_loss_its_step_starts_again_from_the_owners_count_and_others_go_on():
    outbox = Outbox()
    for step, first in [(0, 0), (0, 1), (1, 0)]:
        add(outbox, step, first)()
    finish = add(outbox, 0, 2)
    outbox.answered(Refused("gap", ""))
    finish()
    assert (places(outbox), outbox.made) == ([(1, 0)], {1: 1})
    assert outbox.slate_from_head([Opening(0, POLICY, 9)], {0: 4}, 2).slots == range(4, 6)
