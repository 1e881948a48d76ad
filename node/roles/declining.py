"""A node that cannot work for a run says why, to its user and to the run's owner."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from node.errors import Declined, GaveUp, UserError
from node.network import Network
from node.protocol.run import Run
from node.roles.choice import Chooser
from node.roles.membership import Membership
from node.roles.supervisor import WorkSettings
from node.runtime.child import CannotStart
from node.runtime.concurrency import background
from node.runtime.hardware import detect_hardware
from node.runtime.status import Status
from node.swarm import Swarm

# An owner that is away must not keep the user from the error.
_TELLING_SECONDS = 5.0

log = logging.getLogger(__name__)


@asynccontextmanager
async def declining(
    network: Network, swarm: Swarm, member: Membership, status: Status
) -> AsyncIterator[None]:
    """If the block ends in an error for the user, the owner first gets a last heartbeat."""
    try:
        yield
    except (UserError, GaveUp) as error:
        status.phase = "declined"
        member.declines = _for_owner(error)
        with suppress(TimeoutError, UserError):
            async with (
                asyncio.timeout(_TELLING_SECONDS),
                background(network.presence(swarm).discover()),
            ):
                await member.beat()
        raise


def _for_owner(error: Exception) -> str:
    """Any other message may have the user's paths, or lines of the user's code."""
    if isinstance(error, Declined):
        return str(error)
    if isinstance(error, CannotStart):
        return "its engine could not start"
    return "it ended with an error, which its own log has"


def require_role(chooser: Chooser) -> None:
    if not chooser.roles:
        raise Declined(f"this machine can take no role in the run: {chooser.why}")


def check_fit(run: Run, work: WorkSettings, network: Network) -> None:
    """Refuses a role that cannot work, and says which tasks the node will miss."""
    if work.role == "relay":
        if not network.hosts:
            raise Declined(
                "a relay must accept connections; see --listen, --https-port, --announce"
            )
        return
    lack = detect_hardware().lacks(run.needs) if work.role else None
    if lack:
        raise Declined(f"this machine cannot take the {work.role} role: {lack}")
    lacks = [work.capabilities.lacks(source) for source in run.sources]
    advice = "; ".join(dict.fromkeys(filter(None, lacks)))
    if work.role and lacks and all(lacks):
        raise Declined(f"this node can grade none of the run's tasks: {advice}")
    if advice:
        log.warning("this node is not given some of the run's tasks: %s", advice)
