import hashlib
from collections import Counter

from node.protocol.fields import Blob
from node.protocol.pool import Invite
from node.protocol.run import Source
from node.protocol.tasks import Draw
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
    counts = Counter(draw(slot=slot).task(SOURCES)[0].reward for slot in range(2000))
    assert 1400 < counts["math"] < 1600
    only = {draw(slot=slot, rewards=("code",)).task(SOURCES) for slot in range(200)}
    assert only == {(SOURCES[1], number) for number in range(10)}
    with refused("no-tasks"):
        draw(rewards=()).task(SOURCES)
