"""`intellect-node start`: find a run, take roles in it, and work until the run ends."""

import asyncio
import logging
import random
import shutil
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from node import commands
from node.errors import NoRoom, Refused, Unavailable
from node.net.heads import Heads
from node.network import Network, open_network
from node.protocol.fields import short
from node.protocol.peer import Roles
from node.protocol.run import Head, RunMemory
from node.protocol.tickets import Ticket
from node.roles.choice import Chooser
from node.roles.declining import check_fit, declining, require_role
from node.roles.discovery import Wanted, find_swarm
from node.roles.joining import JoinCredentials
from node.roles.ledger_copy import LedgerCopy
from node.roles.machine import machine_of
from node.roles.membership import Membership, join_pool
from node.roles.supervisor import Supervisor, WorkSettings
from node.runtime.concurrency import background
from node.runtime.disk import wait_for_room
from node.runtime.folders import update_folder
from node.runtime.hardware import detect_hardware
from node.runtime.limits import PAUSE_FILE, Hours, guard_memory, why_resting
from node.runtime.live_line import showing
from node.runtime.progress import current_task, new_report
from node.runtime.status import Activity, Status
from node.settings import Settings
from node.swarm import Swarm
from node.transfer.checkpoints import Checkpoints
from node.transfer.local_model import BaseModelOptions
from node.wording import time_in_words

# The range of seconds for which a run must be short of a role before this node takes it.
_PATIENCE_SECONDS = (30.0, 300.0)
_FIRST_HEAD_SECONDS = 5.0
_PROGRESS_SECONDS = 0.25
_KEEP_TRIES = 3
# Policies kept whole beside the snapshot: the one in use, and one that a reopened step asks for.
_SPARE_POLICIES = 2

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class NodeOptions:
    """A volunteer's options: the owner to `follow`, where to `keep` models, and its limits."""

    follow: str | None
    keep: Path | None
    hours: Hours
    max_ram: int | None
    base: BaseModelOptions
    ticket: Ticket | None = None


async def run_daemon(
    settings: Settings,
    work: WorkSettings,
    options: NodeOptions,
    status: Status,
    ready: Callable[[], None],
) -> None:
    home = settings.home
    guards = [guard_memory(options.max_ram)] if options.max_ram else []
    async with AsyncExitStack() as stack:
        stack.enter_context(showing(lambda: status.progress or _doing_for(status)))
        network = await stack.enter_async_context(open_network(settings, status))
        reports = (_keep_reporting(network, status), _follow_progress(status))
        await stack.enter_async_context(
            background(status.keep_written(home.path), *reports, *guards)
        )
        status.address = network.address
        status.monitor = network.monitor.url
        ready()
        await network.join(status.doing)
        credentials = JoinCredentials(
            status.name, options.ticket, may_relay=work.role in (None, "relay")
        )
        if options.follow:
            wanted = Wanted(owner=options.follow, last=work.run_id or home.run)
        else:
            wanted = Wanted(run=work.run_id, last=home.run)
        while swarm := await _find(network, wanted, credentials, status):
            await _work_in(network, swarm, work, options, status)
            if status.slashed or not options.follow:
                break
            wanted = Wanted(owner=options.follow, last=swarm.run.digest, ended=swarm.heads.signed)


async def _find(
    network: Network, wanted: Wanted, credentials: JoinCredentials, status: Status
) -> Swarm | None:
    """None for a key that is slashed in the run."""
    try:
        return await find_swarm(network, wanted, credentials, status.doing)
    except Refused as refusal:
        if refusal.reason != "slashed":
            raise
        status.slashed = refusal.detail
        status.doing(Activity("slashed", f"slashed: {status.slashed}"))
        return None


async def _keep_reporting(network: Network, status: Status) -> None:
    await network.nat.monitor.changes.next(None, after=0)
    while True:
        status.address = network.address
        status.reachable = bool(network.hosts)
        status.line = network.nat.describe()
        await network.nat.monitor.changes.next(1.0)


async def _follow_progress(status: Status) -> None:
    while True:
        status.progress = str(current_task() or "")
        await asyncio.sleep(_PROGRESS_SECONDS)


def _doing_for(status: Status) -> str:
    return f"{status.activity} ({time_in_words(max(0.0, time.time() - status.since))})"


async def _work_in(
    network: Network, swarm: Swarm, work: WorkSettings, options: NodeOptions, status: Status
) -> None:
    """Until its part in the run is over."""
    run = swarm.run
    network.home.remember_run(run.digest)
    status.enter(run.digest, run.body.name)
    status.doing(Activity("working", "joining the run"))
    log.info("joining run %s (%s)", run.digest, run.body.name)
    await _take_roles(network, swarm, work, options, status)
    if not status.slashed:
        await asyncio.to_thread(shutil.rmtree, swarm.store.root, ignore_errors=True)


async def _take_roles(
    network: Network, swarm: Swarm, work: WorkSettings, options: NodeOptions, status: Status
) -> None:
    resting = partial(why_resting, network.home.path, options.hours)
    heads = swarm.heads
    rpc_queue = swarm.contact.rpc_queue
    checkpoints = swarm.new_checkpoints(_SPARE_POLICIES, new_report(), options.base)
    rpc_client, member = join_pool(
        network, swarm, checkpoints, status, work.capabilities.graders, work.shares_log, work.engine
    )
    ledger = await asyncio.to_thread(
        LedgerCopy, network.home.path, swarm.run, heads, swarm.blobs, swarm.bans
    )
    supervisor = Supervisor(work, swarm, checkpoints, rpc_client, member, status, rpc_queue)
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(declining(network, swarm, member, status))
        stack.callback(supervisor.dismiss)
        check_fit(swarm.run.body, work, network)
        chooser = await _new_chooser(network, swarm, work) if work.role is None else None
        while True:
            if resting():
                supervisor.dismiss()
                await _rest(network, swarm, member, status, resting)
            member.declines = chooser.declines if chooser else ""
            status.roles = roles = chooser.roles if chooser else (work.role or "relay",)
            status.why = chooser.why if chooser else "as asked"
            log.info("taking the role %s: %s", " and ".join(roles), status.why)
            relaying = rpc_queue if "relay" in roles else None
            async with (
                network.serve(swarm, roles, rpc_queue=relaying),
                background(ledger.follow(), _warn_of_memory(heads, work)),
            ):
                async with background(supervisor.run(roles), member.keep_telling()):
                    over = await _until_change(network, swarm, member, status, chooser, resting)
                if over:
                    supervisor.dismiss()
                    if options.keep and not status.slashed and _has_result(heads.current):
                        folder = options.keep / short(swarm.run.digest)
                        await _keep_model(checkpoints, heads, folder)
                    await _leave(network, heads, member, status, ledger)
                    return
            if member.must_restart:
                log.info("restarting the work, as the run's owner has commanded")
                member.must_restart = False
                supervisor.dismiss()


async def _rest(
    network: Network,
    swarm: Swarm,
    member: Membership,
    status: Status,
    resting: Callable[[], str | None],
) -> None:
    """Serve nobody and do no work, but let the owner know that the node is still there."""
    status.phase = "paused"
    if (network.home.path / PAUSE_FILE).exists():
        log.info("to go on, run `%s`", commands.resume_node())
    async with background(network.presence(swarm).discover(), member.keep_telling()):
        while why := resting():
            status.doing(Activity("waiting", why))
            await asyncio.sleep(1.0)


async def _new_chooser(network: Network, swarm: Swarm, work: WorkSettings) -> Chooser:
    async with network.serve(swarm, ()):
        await swarm.heads.first(_FIRST_HEAD_SECONDS)
    held = sum(path.stat().st_size for path in swarm.store.root.rglob("*") if path.is_file())
    machine = machine_of(network, work.capabilities, work.engine, held)
    patience = random.uniform(*_PATIENCE_SECONDS)
    chooser = Chooser(swarm.run.body, _memory(swarm.heads), machine, _wanted(swarm.heads), patience)
    require_role(chooser)
    return chooser


async def _warn_of_memory(heads: Heads, work: WorkSettings) -> None:
    """Tell the user now what would show only with the checkpoint, which may take hours to fetch."""
    await heads.first()
    memory, limit = heads.current.memory, work.engine.max_memory
    if memory and limit and work.role in ("inference", "validator"):
        needed = memory.on(bool(detect_hardware().gpu_memory)).validating
        if limit < needed:
            log.warning("--max-memory is probably too small: about %.1f GB is needed", needed / 1e9)


async def _until_change(
    network: Network,
    swarm: Swarm,
    member: Membership,
    status: Status,
    chooser: Chooser | None,
    resting: Callable[[], str | None],
) -> bool:
    """Whether this node's part in the run is over."""
    heads = swarm.heads
    while not status.slashed and not heads.has_finished:
        await heads.after(heads.sequence, 0.5)
        status.peers = len(swarm.peers)
        status.sent_bytes = network.uploads.sent
        status.step = heads.current.newest.step if heads.signed else None
        if member.must_restart or resting():
            return False
        # A certified node that generates does whatever the run is short of, as it is.
        is_settled = member.is_certified and "inference" in status.roles
        if (
            chooser
            and not is_settled
            and chooser.reconsider(_memory(heads), _wanted(heads), time.monotonic())
        ):
            require_role(chooser)
            return False
    return True


def _has_result(head: Head) -> bool:
    """Not if the end was learned from the DHT, after the owner had left the run."""
    return not (head.successor or head.is_blank)


async def _keep_model(checkpoints: Checkpoints, heads: Heads, folder: Path) -> None:
    """Peers stay for as long as someone downloads from them."""
    for tries_left in reversed(range(_KEEP_TRIES)):
        try:
            async with checkpoints.use(heads.current.newest.manifest) as policy:
                copy = partial(asyncio.to_thread, update_folder, policy, folder)
                await wait_for_room(copy, folder)
            log.info("the finished model is in %s", folder)
            return
        except (Unavailable, Refused, NoRoom, OSError) as error:
            if not tries_left:
                log.warning("could not keep the finished model: %s", error)


async def _leave(
    network: Network, heads: Heads, member: Membership, status: Status, ledger: LedgerCopy
) -> None:
    if status.slashed:
        status.doing(Activity("slashed", f"slashed: {status.slashed}"))
        return
    with suppress(TimeoutError, Unavailable, Refused):  # For the final totals.
        async with asyncio.timeout(2.0):
            await asyncio.gather(member.beat(), ledger.catch_up())
    status.owners_activity = ""
    status.diagnosis = None
    status.doing(Activity("waiting", f"the run has finished: {heads.current.note}"))
    await network.linger()


def _memory(heads: Heads) -> RunMemory | None:
    return heads.current.memory if heads.signed else None


def _wanted(heads: Heads) -> Roles:
    """With no head to be had, the owner is probably waiting for a relay."""
    return heads.current.wanted if heads.signed else ("relay",)
