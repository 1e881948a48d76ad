"""The owner's control API: JSON over HTTP on loopback, for whoever can read the home's token.

    POST /v1/ACTION   {"node": a key, its start, or a name}

A web page can neither read the token nor send the header that must hold it.
"""

import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import msgspec
from aiohttp import web

from node.commands import list_nodes
from node.errors import UserError
from node.runtime.addresses import Endpoint
from node.runtime.files import write_atomically
from node.runtime.monitor import serve_locally
from trainer.pool.membership.commands import Commands
from trainer.pool.membership.members import Pool
from trainer.pool.membership.views import describe_member
from trainer.pool.practices import Practices
from trainer.pool.slashing import Slashing
from trainer.service.logs import Logs
from trainer.state.control_file import CONTROL_FILE, ControlFile
from trainer.state.tickets import Tickets


class _Request(msgspec.Struct):
    node: str | None = None


class Control:
    """Carries out the owner's commands. `on_change` is called after each."""

    def __init__(
        self,
        pool: Pool,
        practices: Practices,
        slashing: Slashing,
        commands: Commands,
        logs: Logs,
        tickets: Tickets,
        on_change: Callable[[], None],
    ) -> None:
        self._pool = pool
        self._practices = practices
        self._slashing = slashing
        self._commands = commands
        self._logs = logs
        self._tickets = tickets
        self._on_change = on_change

    async def act(self, action: str, node: str | None) -> dict[str, Any]:
        commands, pool = self._commands, self._pool
        match action:
            case "nodes":
                return {"nodes": [describe_member(pool, key) for key in pool.members]}
            case "logs":
                return {"lines": await self._logs.read(self._find(node))}
            case "ban":
                self._ban(node)
            case "certify":
                pool.certify(self._find(node))
            case "pardon":
                key = self._find(node)
                if not pool.members[key].slashed:
                    raise UserError(f"{node} is not slashed, so there is nothing to pardon")
                pool.pardon(key)
            case "widen":
                self._practices.widen(self._find(node))
            case "restart":
                keys = [self._find(node)] if node else filter(pool.is_alive, pool.members)
                for key in keys:
                    commands.give(key, "restart")
            case "pause" | "resume":
                commands.is_paused = action == "pause"
            case "stop":
                commands.is_stopping = True
            case _:
                raise UserError(f"there is no action {action!r}")
        self._on_change()
        return {}

    def _ban(self, node: str | None) -> None:
        """Ban a member or a ticket's holder, whom peers serve even if it never sent a heartbeat."""
        holders = {each.key: each.name for each in self._tickets.holders()}
        key = self._find(node, holders)
        self._pool.enrol(key, holders.get(key, ""))
        if not self._pool.members[key].slashed:
            self._slashing.ban(key, "banned by the owner")
        self._tickets.dismiss(key)

    def _find(self, node: str | None, others: dict[str, str] | None = None) -> str:
        """The key that the owner means, among the members and these other keys with their names."""
        names = (others or {}) | {key: m.heartbeat.name for key, m in self._pool.members.items()}
        if not node:
            raise UserError("name a node")
        if node in names:
            return node
        # Anyone can take a name that looks like another's key, so a match of both is ambiguous.
        found = [key for key, name in names.items() if key.startswith(node) or name == node]
        if len(found) != 1:
            raise UserError(
                f"{len(found)} members match {node!r}; give a key from `{list_nodes()}`"
            )
        return found[0]


@asynccontextmanager
async def open_control(home: Path, control: Control) -> AsyncIterator[None]:
    token = secrets.token_hex(32)

    async def handle(request: web.Request) -> web.StreamResponse:
        given = request.headers.get("Authorization", "").encode(errors="replace")
        has_token = secrets.compare_digest(given, f"Bearer {token}".encode())
        if request.method != "POST" or not has_token:
            raise web.HTTPUnauthorized
        try:
            body = msgspec.json.decode(await request.read() or b"{}", type=_Request)
            action = request.path.removeprefix("/v1/")
            return web.json_response(await control.act(action, body.node))
        except (UserError, msgspec.DecodeError) as error:
            return web.Response(status=400, text=str(error))

    async with serve_locally(Endpoint("127.0.0.1", 0), handle) as url:
        write_atomically(
            home / CONTROL_FILE, msgspec.json.encode(ControlFile(url, token)), mode=0o600
        )
        try:
            yield
        finally:
            (home / CONTROL_FILE).unlink(missing_ok=True)
