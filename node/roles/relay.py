"""The relay role: stand between the owner and the crowd.

Every node serves checkpoints. A relay also mirrors the tasks, and its server queues RPCs for the
owner.
"""

import asyncio
import logging
from collections.abc import Callable

from node.errors import Refused, Unavailable
from node.net.heads import Heads
from node.net.rpc_queue import RpcQueue
from node.protocol.assignments import Assignments
from node.runtime.status import Activity, Status

log = logging.getLogger(__name__)


async def mirror_tasks(heads: Heads, assignments: Assignments, has: Callable[[str], bool]) -> None:
    await heads.first()
    while True:
        try:
            return await assignments.mirror(has)
        except (Unavailable, Refused) as error:
            log.debug("cannot mirror the tasks yet: %s", error)
            await asyncio.sleep(1.0)


async def report_relaying(status: Status, heads: Heads, rpc_queue: RpcQueue) -> None:
    """Keeps the status of a node that has no other role."""
    status.doing(Activity("waiting", "waiting for the run's first checkpoint"))
    await heads.first()
    while True:
        rpcs = "and carrying RPCs" if rpc_queue.attached else "(no RPCs: no owner)"
        status.doing(Activity("working", f"serving policy {heads.current.newest.step} {rpcs}"))
        await asyncio.sleep(1.0)
