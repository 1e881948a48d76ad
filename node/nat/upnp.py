"""`--upnp`: has the home router forward the daemon's two ports for as long as it runs."""

import asyncio
import ipaddress
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

import miniupnpc

# Renewed three times as often. If the daemon is killed, the router forgets the ports after this.
_LEASE_SECONDS = 3600
_SEARCH_MILLISECONDS = 2000

log = logging.getLogger(__name__)


class PortMapping:
    """Ports that the router is asked to forward.

    `ip` is the router's outer address while they are mapped. Otherwise `problem` says why not.
    """

    def __init__(self, ports: Sequence[int]) -> None:
        self.ip: str | None = None
        self.problem = ""
        self._ports = ports
        self._router: Any = None
        self._mapped: set[int] = set()

    async def renew(self) -> None:
        before = self.ip, self.problem
        try:
            self.ip = await asyncio.to_thread(self._map)
            self.problem = ""
        except Exception as error:  # The library raises nothing narrower.
            self.ip = None
            self.problem = f"the router mapped no ports by UPnP ({error!s:.100})"
        if (self.ip, self.problem) != before:
            ports = " and ".join(map(str, self._ports))
            log.info("%s", self.problem or f"the router forwards the ports {ports} of {self.ip}")

    def remove(self) -> None:
        for port in self._mapped:
            with suppress(Exception):
                self._router.deleteportmapping(port, "TCP")

    def _map(self) -> str:
        """The router is sought anew each time, as the machine may be on another network."""
        router = miniupnpc.UPnP()
        router.discoverdelay = _SEARCH_MILLISECONDS
        try:
            router.discover()
            router.selectigd()
        except Exception as error:
            raise ConnectionError("none answers, or it has no public address itself") from error
        self._router = router
        self._mapped = set()
        for port in self._ports:
            router.addportmapping(
                port, "TCP", router.lanaddr, port, "intellect-node", "", _LEASE_SECONDS
            )
            self._mapped.add(port)
        return str(ipaddress.ip_address(router.externalipaddress()))


@asynccontextmanager
async def open_mapping(ports: Sequence[int]) -> AsyncIterator[PortMapping]:
    mapping = PortMapping(ports)
    try:
        await mapping.renew()
        yield mapping
    finally:
        await asyncio.to_thread(mapping.remove)
