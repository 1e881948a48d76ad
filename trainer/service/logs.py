"""Asks a member for its recent log, and waits for the call that brings it."""

from collections.abc import Callable

from node.errors import UserError
from node.protocol.envelope import verify
from node.protocol.pool import HEARTBEAT_SECONDS, Log, Message
from node.runtime.concurrency import Condition
from trainer.pool.membership.commands import Commands
from trainer.pool.membership.members import Pool
from trainer.service.dispatch import IncomingRpc


class Logs:
    """The logs that the owner has asked for. `on_command` hears that the head should say so."""

    def __init__(
        self, run_id: str, pool: Pool, commands: Commands, on_command: Callable[[], None]
    ) -> None:
        self._run_id = run_id
        self._pool = pool
        self._commands = commands
        self._on_command = on_command
        self._asked: dict[str, Log | None] = {}
        self._changes = Condition()

    async def read(self, key: str) -> tuple[str, ...]:
        self._asked[key] = None
        self._commands.give(key, "send-log")
        self._on_command()
        await self._changes.until(lambda: self._asked.get(key), 2 * HEARTBEAT_SECONDS)
        answer = self._asked.pop(key, None)
        if answer is None:
            raise UserError("the node did not answer")
        if answer.lines is None:
            raise UserError("the node keeps its log to itself; its user can pass --share-log")
        return answer.lines

    async def answer(self, rpc: IncomingRpc) -> Message:
        answer = verify(rpc.record, Log, self._run_id)
        key = answer.signer
        member = self._pool.members.get(key)
        if member and key in self._asked and answer.body.heartbeat >= member.heartbeat.sequence:
            self._asked[key] = answer.body
            self._changes.notify()
        return Message()
