"""Lets aiohttp make its requests over links."""

from typing import Any
from weakref import WeakValueDictionary

import aiohttp
from aiohttp.client_proto import ResponseHandler

from node.nat.link import Link


class LinkConnector(aiohttp.BaseConnector):
    def __init__(self, keep_seconds: float) -> None:
        super().__init__(limit=0, keepalive_timeout=keep_seconds)
        self._links: WeakValueDictionary[str, Link] = WeakValueDictionary()

    def url_of(self, link: Link) -> str:
        """The link is encrypted already."""
        self._links[name := f"link-{id(link)}"] = link
        return f"http://{name}"

    async def _create_connection(self, req: Any, traces: Any, timeout: Any) -> ResponseHandler:
        try:
            protocol = self._factory()
            self._links[req.url.host].open(protocol)
        except ConnectionError as error:
            raise aiohttp.ClientConnectionError(str(error)) from error
        return protocol
