"""The relay role: stand between the owner and the crowd.

Every node serves checkpoints. A relay also mirrors the tasks and carries calls to the owner.
"""

import asyncio
import logging

from node.errors import Refused, Unavailable
from node.net.call_queue import Switchboard
from node.net.server import Server
from node.protocol.assignments import Assignments
from node.roles.membership import Membership

log = logging.getLogger(__name__)


class Relay:
    def __init__(self, server: Server) -> None:
        self._switchboard = server.switchboard = server.switchboard or Switchboard()
        server.answer = self._switchboard.call

    async def run(self, member: Membership, leads: bool) -> None:
        """The status is that of the role that `leads`."""
        swarm = member.swarm
        mirrored = swarm.run.body.recipe is None
        doing = member.status.doing if leads else lambda _: None
        doing("waiting for the run's first checkpoint")
        await swarm.head_after(-1)
        while True:
            calls = "and carrying calls" if self._switchboard.attached else "(no calls: no owner)"
            doing(f"serving policy {swarm.head.newest.step} {calls}")
            try:
                if not mirrored:
                    await Assignments(swarm.id, swarm.recipe, swarm.blob).mirror(swarm.store.has)
                mirrored = True
            except (Unavailable, Refused) as error:
                log.debug("cannot mirror the tasks yet: %s", error)
            await asyncio.sleep(1.0)
