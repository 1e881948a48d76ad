"""The owner's control API: JSON over HTTP on loopback, for whoever can read the home's token.

    POST /v1/ACTION   {"node": a key, its start, or a name}

A web page can neither read the token nor send the header that must hold it.
"""

import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import msgspec
from aiohttp import web

from node.errors import UserError
from node.protocol.envelope import verify
from node.protocol.pool import HEARTBEAT_SECONDS, Log, Parcel
from node.runtime.addresses import Endpoint
from node.runtime.concurrency import Changes
from node.runtime.files import write_atomically
from node.runtime.monitor import serve_locally
from trainer.cli.control import CONTROL_FILE, ControlFile
from trainer.pool.views import describe_member
from trainer.publishing.heads import Coordinator
from trainer.rollouts.intake import Intake


class _Request(msgspec.Struct):
    node: str | None = None


class Control:
    def __init__(self, run_id: str, coordinator: Coordinator, intake: Intake) -> None:
        self._run_id = run_id
        self._coordinator = coordinator
        self._intake = intake
        self._pool = intake.pool
        self._logs: dict[str, Log | None] = {}
        self._changes = Changes()
        coordinator.reception.handlers[Log.KIND] = self._take_log

    async def act(self, action: str, node: str | None) -> dict[str, Any]:
        coordinator, pool = self._coordinator, self._pool
        match action:
            case "nodes":
                return {"nodes": [describe_member(self._intake, key) for key in pool.members]}
            case "logs":
                return {"lines": await self._read_log(self._find(node))}
            case "ban":
                if not pool.members[key := self._find(node)].slashed:
                    self._intake.review.ban(key, "banned by the owner")
            case "certify":
                member = pool.edit(self._find(node))
                member.certified_by_order = True
                member.invite = msgspec.structs.replace(member.invite, certified=True)
            case "restart":
                for key in [self._find(node)] if node else filter(pool.is_alive, pool.members):
                    self._order(key, "restart")
            case "pause" | "resume":
                coordinator.is_paused = action == "pause"
            case "stop":
                coordinator.is_stopping = True
            case _:
                raise UserError(f"there is no action {action!r}")
        coordinator.record()
        coordinator.changes.notify()
        return {}

    def _find(self, node: str | None) -> str:
        members = self._pool.members
        if not node:
            raise UserError("name a node")
        if node in members:
            return node
        # Anyone can take a name that looks like another's key, so a match of both is ambiguous.
        found = [k for k, m in members.items() if k.startswith(node) or m.heartbeat.name == node]
        if len(found) != 1:
            raise UserError(f"{len(found)} members match {node!r}; give a key from 'nodes --json'")
        return found[0]

    def _order(self, key: str, order: str) -> None:
        self._coordinator.reception.orders.setdefault(key, set()).add(order)
        self._coordinator.changes.notify()

    async def _read_log(self, key: str) -> tuple[str, ...]:
        self._logs[key] = None
        self._order(key, "send-log")
        await self._changes.until(lambda: self._logs.get(key), 2 * HEARTBEAT_SECONDS)
        if (answer := self._logs.pop(key, None)) is None:
            raise UserError("the node did not answer")
        if answer.lines is None:
            raise UserError("the node keeps its log to itself; its user can pass --share-log")
        return answer.lines

    async def _take_log(self, raw: bytes, _: object) -> Parcel:
        answer = verify(raw, Log, self._run_id)
        member = self._pool.members.get(answer.signer)
        if (
            member
            and answer.signer in self._logs
            and answer.body.heartbeat >= member.heartbeat.sequence
        ):
            self._logs[answer.signer] = answer.body
            self._changes.notify()
        return Parcel()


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
