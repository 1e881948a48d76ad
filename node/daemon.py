"""`intellect-node start`: find a run, take roles in it, and work until the run ends."""

import asyncio
import logging
import random
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from node.cli.command import has_compute
from node.dht.runs import find_run
from node.engines.choice import EngineChoice
from node.errors import Refused, Unavailable, UserError
from node.network import Network, open_network
from node.protocol.peer import Role, Roles
from node.protocol.run import Run
from node.rewards.abilities import Abilities
from node.roles.choice import Chooser, Machine
from node.roles.ledger_copy import LedgerCopy
from node.roles.membership import Membership
from node.roles.supervisor import Crew
from node.runtime.concurrency import background
from node.runtime.hardware import detect_hardware
from node.runtime.status import Status
from node.settings import Joining
from node.transfer.blobs import Swarm

# The range of seconds for which a run must be short of a role before this node takes it.
_PATIENCE_SECONDS = (30.0, 300.0)
_FIRST_HEAD_SECONDS = 5.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settings:
    """`role` is None for auto. `compute` names the class that the compute process runs."""

    role: Role | None
    run_id: str | None
    engine: EngineChoice
    abilities: Abilities
    shares_log: bool
    compute: str


async def run_daemon(
    joining: Joining, settings: Settings, status: Status, ready: Callable[[], None]
) -> None:
    home = joining.home
    async with open_network(joining) as network, background(status.keep_written(home.path)):
        status.address, status.monitor = network.dht.address, network.monitor.url
        network.monitor.sources.append(status.figures)
        network.monitor.trouble = status.trouble
        ready()
        await network.join(status.doing)
        status.address, status.reachable = network.dht.address, bool(network.hosts)
        run = await find_run(network.dht, network.client, settings.run_id, status.doing, home.run)
        home.remember_run(run.digest)
        status.doing("joining the run")
        status.run, status.run_name = run.digest, run.body.name
        log.info("joining run %s (%s)", run.digest, run.body.name)
        _check_fit(run.body, settings, network)
        swarm = await network.open_swarm(run)
        await _work(network, swarm, settings, status)
    if not status.slashed:
        shutil.rmtree(swarm.store.root, ignore_errors=True)


def machine_of(network: Network, abilities: Abilities, devices: int = 1, held: int = 0) -> Machine:
    """`held` is the bytes of the run that are on the disk already."""
    free = shutil.disk_usage(network.home.path).free + held
    disk = min(free, network.joining.max_disk or free)
    reachable = bool(network.hosts)
    return Machine(detect_hardware(), disk, reachable, has_compute(), abilities.rewards, devices)


async def _work(network: Network, swarm: Swarm, settings: Settings, status: Status) -> None:
    home, chooser = network.home, None
    if settings.role is None:
        async with network.serve(swarm, ()):
            await swarm.head_after(-1, _FIRST_HEAD_SECONDS)
        held = sum(path.stat().st_size for path in swarm.store.root.rglob("*") if path.is_file())
        machine = machine_of(network, settings.abilities, settings.engine.tensor_parallel, held)
        patience = random.uniform(*_PATIENCE_SECONDS)
        chooser = Chooser(swarm.run.body, machine, _wanted(swarm), patience)
        if not chooser.roles:
            raise UserError(f"this machine can take no role in the run: {chooser.why}")
    member = Membership(
        swarm, home.key, home.next_sequence, (), status, None, settings.abilities.rewards
    )
    member.shares_log = settings.shares_log
    ledger = await asyncio.to_thread(LedgerCopy, home.path, swarm)
    crew = Crew(network.server, member, settings.compute, settings.engine, settings.abilities)
    try:
        while True:
            roles = chooser.roles if chooser else (settings.role or "relay",)
            status.roles = member.roles = roles
            status.why = chooser.why if chooser else "as asked"
            log.info("taking the role %s: %s", " and ".join(roles), status.why)
            async with network.serve(swarm, roles), background(ledger.follow()):
                async with background(crew.work(roles)):
                    over = await _until_change(member, chooser)
                if over:
                    await _leave(network, member, ledger)
                    return
            if member.must_restart:
                log.info("restarting the work, as the run's owner has ordered")
                member.must_restart = False
                crew.dismiss()
    finally:
        crew.dismiss()


async def _until_change(member: Membership, chooser: Chooser | None) -> bool:
    """Whether this node's part in the run is over."""
    swarm, status = member.swarm, member.status
    while not status.slashed and not (swarm.signed_head and swarm.head.state == "finished"):
        await swarm.head_after(swarm.sequence, 0.5)
        status.peers = len(swarm.peers)
        status.step = swarm.head.newest.step if swarm.signed_head else None
        if member.must_restart:
            return False
        if chooser and chooser.reconsider(_wanted(swarm), time.monotonic()):
            return False
    return True


async def _leave(network: Network, member: Membership, ledger: LedgerCopy) -> None:
    status = member.status
    if status.slashed:
        status.doing(f"slashed: {status.slashed}")
        return
    with suppress(TimeoutError, Unavailable, Refused):  # For the final totals.
        async with asyncio.timeout(2.0):
            await asyncio.gather(member.beat(), ledger.catch_up())
    status.doing(f"the run has finished: {member.swarm.head.note}")
    await network.linger()


def _wanted(swarm: Swarm) -> Roles:
    """With no head to be had, the owner is probably waiting for a relay."""
    return swarm.head.wanted if swarm.signed_head else ("relay",)


def _check_fit(run: Run, settings: Settings, network: Network) -> None:
    """Refuses a role that cannot work, and says which tasks the node will miss."""
    if settings.role == "relay":
        if not network.hosts:
            raise UserError(
                "a relay must accept connections; see --listen, --https-port, --announce"
            )
        return
    if settings.role and (lack := detect_hardware().lacks(run.needs)):
        raise UserError(f"this machine cannot take the {settings.role} role: {lack}")
    lacks = [settings.abilities.lacks(source) for source in run.sources]
    advice = "; ".join(dict.fromkeys(filter(None, lacks)))
    if settings.role and lacks and all(lacks):
        raise UserError(f"this node can grade none of the run's tasks: {advice}")
    if advice:
        log.warning("this node is not given some of the run's tasks: %s", advice)
