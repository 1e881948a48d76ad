import itertools

import pytest
from msgspec.structs import replace

from node.protocol.ledger import Event, LedgerEntry
from node.protocol.run import Run
from node.roles.ledger_copy import LedgerCopy, copy_path, read_copy
from node.runtime.concurrency import background
from tests.support.network import head_record
from tests.support.waiting import eventually, refused

A, B, C = (letter * 64 for letter in "abc")


class Scene:
    """A node whose store already has every entry that the owner signs."""

    def __init__(self, loopback, swarm):
        self.loopback, self.swarm, self.sequences = loopback, swarm, itertools.count(1)
        self.path = copy_path(loopback.folder, swarm.run.digest)

    def open(self):
        swarm = self.swarm
        return LedgerCopy(self.loopback.folder, swarm.run, swarm.heads, swarm.blobs, swarm.bans)

    def extend(self, chain, *events):
        chain = [*chain]
        for event in events:
            previous = chain[-1] if chain else self.swarm.run.digest
            entry = self.loopback.sign(LedgerEntry(len(chain), previous, 0, (event,)))
            chain.append(self.swarm.store.put(entry.raw).digest)
        head = replace(head_record(next(self.sequences)), ledger=chain[-1])
        self.swarm.heads.offer(self.loopback.sign(head).raw)
        return chain

    def aside(self):
        return [path for path in self.path.parent.iterdir() if path != self.path]


def digests(path):
    with read_copy(path) as (_, entries):
        return [entry.digest for entry in entries]


@pytest.fixture
async def scene(loopback):
    return Scene(loopback, (await loopback.node()).swarm)


@pytest.mark.parametrize(("shared", "added"), [(0, 1), (1, 1), (1, 5), (2, 1)])
async def test_a_fork_is_followed_and_the_old_copy_kept(scene, caplog, shared, added):
    pardon = Event("returned", A, pardoned=True)
    old = scene.extend([], Event("slashed", A), Event("slashed", B), pardon)
    copy = scene.open()
    await copy.catch_up()
    new = scene.extend(old[:shared], *[Event("slashed", C)] * added)
    async with background(copy.follow()):
        await eventually(lambda: digests(scene.path) == new, 5)
    assert [digests(path) for path in scene.aside()] == [old]
    assert f"forks at entry {shared}" in caplog.text
    assert [key for key in (A, B, C) if key in scene.swarm.bans] == [*(A, B)[:shared], C]


async def test_a_head_with_an_earlier_entry_is_no_fork(scene):
    chain = scene.extend([], Event("admitted", A), Event("admitted", B))
    copy = scene.open()
    await copy.catch_up()
    scene.extend(chain[:1])
    await copy.catch_up()
    assert (digests(scene.path), scene.aside()) == (chain, [])


async def test_endless_forks_do_not_fill_the_disk(scene):
    copy = scene.open()
    for credit in range(8):
        scene.extend([], Event("credited", A, credit=credit))
        await copy.catch_up()
    assert len(scene.aside()) == 4


async def test_a_misnumbered_entry_does_not_displace_the_copy(scene):
    chain = scene.extend([], Event("admitted", A), Event("admitted", B))
    copy = scene.open()
    await copy.catch_up()
    scene.extend([A, A, chain[0]], Event("admitted", C))
    with refused("broken-chain"):
        await copy.catch_up()
    assert (digests(scene.path), scene.aside()) == (chain, [])


@pytest.mark.parametrize("damage", ["cut", "empty", "another run's"])
async def test_a_damaged_copy_is_kept_aside_and_fetched_again(scene, damage):
    chain = scene.extend([], Event("admitted", A), Event("admitted", B))
    await scene.open().catch_up()
    other = scene.loopback.key.sign(Run("another", A, None)).raw
    contents = {"cut": scene.path.read_bytes()[:-5], "empty": b""}
    scene.path.write_bytes(content := contents.get(damage, len(other).to_bytes(4) + other))
    await scene.open().catch_up()
    assert digests(scene.path) == chain
    assert [path.read_bytes() for path in scene.aside()] == [content]
