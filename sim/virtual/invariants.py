"""What must hold at the end of a simulated run, whatever its faults were."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import cast

from node.protocol.fields import short
from node.protocol.ledger import verify_chain
from sim.virtual.groups import PlannedGroup
from sim.virtual.oracle import Oracle
from sim.virtual.world import World
from trainer.pool.groups import GroupState


def violations(world: World, honest: Collection[str]) -> Iterator[str]:
    """What is wrong. The trainer's side is read from the database and the ledger that it left."""
    world.kill_trainer()
    world.start_trainer()
    yield from wronged(world, honest)
    yield from _wrong_credit(world)
    yield from _lost_or_doubled(world.oracle, honest)
    if steps := world.oracle.miscounted:
        yield f"wrong gradient: that of step {steps[0]} was not the sum over its samples, each once"
    trained = [group for batch in world.oracle.batches.values() for group in batch]
    is_forged = any(cast(PlannedGroup, group).flaw for group in trained)
    if is_forged or len(set(map(id, trained))) < len(trained):
        yield "bad batch: a group was trained on twice, or was forged"


def wronged(world: World, honest: Collection[str]) -> Iterator[str]:
    """The honest keys that were slashed or turned away."""
    for key, member in world.trainer.pipeline.pool.members.items():
        if key in honest and member.slashed:
            yield f"honest slash: {short(key)} for {member.slashed}"
        if key in honest and member.fault:
            yield f"honest device called faulty: {short(key)}: {member.fault}"
        if key in honest and member.failures:
            yield f"honest key turned away: {short(key)}: {member.failures[0].failure}"


def _wrong_credit(world: World) -> Iterator[str]:
    earned, in_ledger = Counter[str](), Counter[str]()
    for move in world.oracle.moves_to(GroupState.ACCEPTED):
        earned[move.author] += move.group.token_count
    for entry in verify_chain(world.run, world.trainer.database.entries()):
        for event in entry.body.events:
            in_ledger[event.key] += event.credit
    for key, member in world.trainer.pipeline.pool.members.items():
        credit = member.totals.credit
        only_generates = member.heartbeat.roles == ("inference",)
        is_short = credit - member.totals.gradient_tokens < earned[key]
        if credit != in_ledger[key] or is_short or (only_generates and credit != earned[key]):
            yield f"wrong credit: {credit} in place of {earned[key]}; ledger: {in_ledger[key]}"


def _lost_or_doubled(oracle: Oracle, honest: Collection[str]) -> Iterator[str]:
    credited = Counter(move.place for move in oracle.moves_to(GroupState.ACCEPTED))
    if twice := [step for (_, step, _), count in credited.items() if count > 1]:
        yield f"credited twice: {len(twice)} slots, the first in step {twice[0]}"
    taken_in = {move.place for move in oracle.moves if move.author in honest}
    dropped = {move.place for move in oracle.moves_to(GroupState.DROPPED)}
    if lost := taken_in - credited.keys() - dropped:
        yield f"credit lost: {len(lost)} groups were taken in and never heard of again"
