"""Lets aiohttp make its requests over links."""

from itertools import count
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import aiohttp
from aiohttp.client_proto import ResponseHandler

from node.nat.hole_puncher import HolePuncher
from node.nat.link import Link
from node.net.client import KEEP_SECONDS
from node.protocol.envelope import Signed
from node.protocol.peer import NodeRecord


class LinkConnector(aiohttp.BaseConnector):
    """The `Links` of the HTTPS client. Each connection that it makes is a stream on a link."""

    def __init__(self, hole_puncher: HolePuncher) -> None:
        super().__init__(limit=0, keepalive_timeout=KEEP_SECONDS)
        self._hole_puncher = hole_puncher
        # aiohttp keeps connections by host, so each link has a host name that no other ever gets.
        self._numbers = count()
        self._names: WeakKeyDictionary[Link, str] = WeakKeyDictionary()
        self._links: WeakValueDictionary[str, Link] = WeakValueDictionary()

    def has_link(self, record: Signed[NodeRecord]) -> bool:
        return self._hole_puncher.link_to(record) is not None

    def may_reach(self, record: Signed[NodeRecord], is_needed: bool) -> bool:
        return self._hole_puncher.may_reach(record, is_needed)

    async def reach(self, record: Signed[NodeRecord], is_needed: bool) -> str:
        link = await self._hole_puncher.reach(record, is_needed)
        name = self._names.setdefault(link, f"link-{next(self._numbers)}")
        self._links[name] = link
        return f"http://{name}"  # The link is encrypted already.

    @property
    def connector(self) -> aiohttp.BaseConnector:
        return self

    async def _create_connection(self, req: Any, traces: Any, timeout: Any) -> ResponseHandler:
        link = self._links.get(req.url.host)
        if link is None:
            raise aiohttp.ClientConnectionError("the link has closed")
        try:
            protocol = self._factory()
            link.open(protocol)
        except ConnectionError as error:
            raise aiohttp.ClientConnectionError(str(error)) from error
        return protocol
