"""`intellect-node start`: find a run, take a role in it, and work until the run ends."""

import asyncio
import logging
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from node.child import Child
from node.command import has_compute
from node.concurrency import background
from node.discovery import find_run
from node.engines.choice import EngineChoice
from node.errors import UserError
from node.hardware import detect_hardware
from node.joining import Joining
from node.network import Network, open_network
from node.progress_bar import log_progress
from node.protocol.peer import Role
from node.protocol.run import Recipe
from node.rewards.abilities import Abilities
from node.roles.choice import choose_role
from node.roles.inference import Inference
from node.roles.membership import Membership
from node.roles.relay import Relay
from node.roles.validator import Validator
from node.status import Status
from node.transfer.checkpoints import Checkpoints
from node.transfer.swarm import Swarm

if TYPE_CHECKING:
    from node.compute import Compute

# The volunteer's own programs come first.
_NICE = 10
# Policies kept whole beside the base: the one in use, and the one that a reopened step asks for.
_SPARE_POLICIES = 2

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settings:
    """`role` is None for auto. `compute` names the class that the compute process runs."""

    role: Role | None
    run_id: str | None
    engine: EngineChoice
    abilities: Abilities
    compute: str


async def run_daemon(
    joining: Joining, settings: Settings, status: Status, ready: Callable[[], None]
) -> None:
    home, abilities = joining.home, settings.abilities
    async with open_network(joining) as network, background(status.keep_written(home.path)):
        status.address = network.dht.address
        ready()
        log.info("this node serves other peers, so they will see its address")
        await network.dht.join_patiently(joining.bootstraps, status.doing)
        run = await find_run(network.dht, network.client, settings.run_id, status.doing)
        if run.body.recipe and settings.role != "relay":
            _check_abilities(abilities, run.body.recipe, needed=settings.role is not None)
        role, why = settings.role, "as asked"
        if role is None:
            role, why = choose_role(
                run.body.recipe, detect_hardware(), has_compute(), abilities.rewards
            )
        log.info("joining run %s (%s) for %s: %s", run.digest, run.body.name, role, why)
        status.doing("joining the run")
        status.run, status.run_name, status.roles = run.digest, run.body.name, (role,)

        swarm = await network.open_swarm(run)
        member = Membership(
            swarm, home.key, home.next_sequence, (role,), status, rewards=abilities.rewards
        )
        async with network.serve(swarm, (role,)):
            async with background(_work(network, member, role, settings)):
                await _until_over(swarm, status)
            if status.slashed:
                status.doing(f"slashed: {status.slashed}")
                return
            with suppress(TimeoutError):
                await asyncio.wait_for(member.beat(), 1.0)  # For the final totals.
            status.doing(f"the run has finished: {swarm.head.note}")
            await network.linger()
    shutil.rmtree(swarm.store.root, ignore_errors=True)


def _check_abilities(abilities: Abilities, recipe: Recipe, needed: bool) -> None:
    lacks = [abilities.lacks(source) for source in recipe.sources]
    advice = "; ".join(dict.fromkeys(filter(None, lacks)))
    if needed and all(lacks):
        raise UserError(f"this node can grade none of the run's tasks: {advice}")
    if advice:
        log.warning("this node is not given some of the run's tasks: %s", advice)


async def _work(network: Network, member: Membership, role: Role, settings: Settings) -> None:
    swarm = member.swarm
    checkpoints = Checkpoints(swarm, _SPARE_POLICIES, log_progress())
    if role == "relay":
        relay = Relay(network.server)
        await member.beat()
        async with background(checkpoints.keep_up(), member.keep_beating()):
            await relay.run(member)
        return
    child: Child[Compute] = Child(
        settings.compute, swarm.recipe, settings.engine, settings.abilities, nice=_NICE
    )
    with child:
        if swarm.run.body.members_only:
            await member.beat()
        async with background(checkpoints.keep_up()):
            # The owner counts on a member from its first heartbeat, so be able to work by then.
            member.status.doing("starting the engine")
            await asyncio.to_thread(child.remote.warm_up)
            await member.beat()
            async with background(member.keep_beating()):
                if role == "inference":
                    await Inference(member, checkpoints, child, settings.engine).run()
                else:
                    await Validator(member, checkpoints, child.remote).run()


async def _until_over(swarm: Swarm, status: Status) -> None:
    while not status.slashed and not (swarm.signed_head and swarm.head.state == "finished"):
        await swarm.head_after(swarm.sequence, 0.5)
        status.peers = len(swarm.peers)
        status.step = swarm.head.newest.step if swarm.signed_head else None
