import hashlib
from collections import Counter

import pytest
from msgspec.structs import replace

from node.protocol.epochs import Epochs
from node.protocol.fields import Blob
from node.protocol.pool import Invite
from node.protocol.run import Source
from node.protocol.tasks import Draw
from tests.support.network import RECIPE
from tests.support.waiting import refused

RUN = "11" * 32
KEY = "22" * 32
SALT = "33" * 32
SOURCES = [Source("math", 3, 1000, Blob.of(b"a")), Source("code", 1, 10, Blob.of(b"b"))]


def draw(run=RUN, key=KEY, salt=SALT, step=1, slot=2, rewards=("math", "code")):
    return Draw(run, Invite(key, salt, rewards, False), step, slot)


def test_seeds_follow_the_documented_derivation():
    fields = bytes.fromhex(RUN + KEY + SALT) + (1).to_bytes(8) + (2).to_bytes(8)
    root = hashlib.sha256(b"intellect-node/assignment\0" + fields).digest()
    assert (
        draw().seeds(2)[1] == int.from_bytes(hashlib.sha256(root + b"sample 1").digest()[:8]) // 2
    )


def test_every_input_changes_the_draw():
    other = "44" * 32
    draws = [draw(), draw(run=other), draw(key=other), draw(salt=other), draw(step=2), draw(slot=1)]
    assert len({seed for each in draws for seed in each.seeds(4)}) == 24


def test_sources_are_drawn_by_weight_among_those_allowed():
    counts = Counter(
        draw(slot=slot).task(replace(RECIPE, sources=SOURCES))[0].reward for slot in range(2000)
    )
    assert 1400 < counts["math"] < 1600
    only = {
        draw(slot=slot, rewards=("code",)).task(replace(RECIPE, sources=SOURCES))
        for slot in range(200)
    }
    assert only == {(SOURCES[1], number) for number in range(10)}
    with refused("no-tasks"):
        draw(rewards=()).task(replace(RECIPE, sources=SOURCES))


def by_epochs(counts, batch, seed):
    sources = tuple(replace(SOURCES[0], count=each) for each in counts)
    return replace(RECIPE, sources=sources, epochs=Epochs(batch, seed))


@pytest.mark.parametrize("counts", [(1,), (8,), (13,), (5, 64), (1000,)])
def test_one_worker_meets_each_task_once_in_an_epoch_and_in_another_order_in_the_next(counts):
    recipe, total = by_epochs(counts, 4, seed=7), sum(counts)
    steps = max(1, total // 4)

    def epoch(number):
        batches = range(number * steps, (number + 1) * steps)
        return [{draw(step=n, slot=slot).place(recipe, None) for slot in range(4)} for n in batches]

    first, second = epoch(0), epoch(1)
    assert len(set().union(*first)) == len(set().union(*second)) == min(total, 4 * steps)
    assert (first != second) == (total > 4)


def test_every_worker_takes_from_the_steps_batch_and_then_draws():
    recipe = by_epochs([1000], 4, seed=None)
    by_key = [
        [draw(key=key * 64, step=3, slot=slot).place(recipe, None)[1] for slot in range(12)]
        for key in "0123456789"
    ]
    assert {frozenset(each[:4]) for each in by_key} == {frozenset(range(12, 16))}
    assert len({each[0] for each in by_key}) > 1
    assert len({task for each in by_key for task in each[4:]}) > 60
