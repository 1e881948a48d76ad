"""`--upnp`: has the home router forward the daemon's two ports for as long as it runs."""

import asyncio
import ipaddress
import logging
import random
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from itertools import product
from typing import Any

import miniupnpc

# Renewed three times as often. If the daemon is killed, the router forgets the ports after this.
_LEASE_SECONDS = 3600
_SEARCH_MILLISECONDS = 2000
# Some routers give only leases without an end, which are asked for as this.
_PERMANENT = 0
_PORTS_TRIED = 4

log = logging.getLogger(__name__)


class PortMapping:
    """Ports that the router is asked to forward.

    `ip` is the router's outer address while they are mapped. Otherwise `problem` says why not.
    `outer` has the router's port for each of ours, which differs where another machine had it.
    """

    def __init__(self, ports: Sequence[int]) -> None:
        self.ip: str | None = None
        self.problem = ""
        self.outer: dict[int, int] = {}
        self._ports = ports
        self._router: Any = None

    async def renew(self) -> None:
        before = self.ip, self.problem, dict(self.outer)
        try:
            self.ip = await asyncio.to_thread(self._map)
            self.problem = ""
        except Exception as error:  # The library raises nothing narrower.
            self.ip = None
            self.problem = f"the router mapped no ports by UPnP ({error!s:.100})"
        if (self.ip, self.problem, self.outer) != before:
            ports = " and ".join(map(str, self.outer.values()))
            log.info("%s", self.problem or f"the router forwards the ports {ports} of {self.ip}")

    def remove(self) -> None:
        for port in self.outer.values():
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
        for port in self._ports:
            wanted = self.outer.get(port, port)
            try:
                self.outer[port] = _forward(router, port, wanted)
            except Exception:
                self.outer.pop(port, None)  # It may be another machine's by now.
                raise
        return str(ipaddress.ip_address(router.externalipaddress()))


def _forward(router: Any, port: int, wanted: int) -> int:
    """The outer port that now leads to this one.

    The library passes on no code of an error, and routers differ in those too. So each refusal is
    met by the next thing that might do: a permanent lease, and then another port.
    """
    others = random.Random(f"{router.lanaddr}:{port}").sample(range(20000, 60000), _PORTS_TRIED - 1)
    refusals = []
    for outer, lease in product((wanted, *others), (_LEASE_SECONDS, _PERMANENT)):
        try:
            router.addportmapping(outer, "TCP", router.lanaddr, port, "intellect-node", "", lease)
        except Exception as refusal:
            refusals.append(refusal)
        else:
            return outer
    raise refusals[0]


@asynccontextmanager
async def open_mapping(ports: Sequence[int]) -> AsyncIterator[PortMapping]:
    mapping = PortMapping(ports)
    try:
        await mapping.renew()
        yield mapping
    finally:
        await asyncio.to_thread(mapping.remove)
