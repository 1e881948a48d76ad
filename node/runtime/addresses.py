"""Where a listener can be reached, and which addresses a peer's word may make a node dial."""

import asyncio
import errno
import ipaddress
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, zip_longest

import psutil

from node.errors import UserError

# Those for documentation count as public, so that tests can stand for the internet with them.
_EXAMPLES = [
    ipaddress.ip_network(each)
    for each in ("192.0.2.0/24", "198.51.100.0/24", "203.0.113.0/24", "2001:db8::/32")
]
ANYWHERE = {4: "0.0.0.0", 6: "::"}


@dataclass(frozen=True)
class Endpoint:
    """A host and a TCP port."""

    host: str
    port: int

    def __str__(self) -> str:
        if ":" in self.host:
            kind = "ip6"
        elif self.host[-1].isdigit():
            kind = "ip4"
        else:
            kind = "dns"
        return f"/{kind}/{self.host}/tcp/{self.port}"

    def bind(self) -> socket.socket:
        """A listening socket that shares its port with nobody."""
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            return socket.create_server((self.host, self.port), family=family)
        except OSError as error:
            causes = {
                errno.EADDRINUSE: f"port {self.port} is already in use; choose another, or 0",
                errno.EADDRNOTAVAIL: f"{self.host} is not an address of this machine",
            }
            cause = causes.get(error.errno or 0, error.strerror)
            raise UserError(f"cannot listen on {self}: {cause}") from error

    @property
    def versions(self) -> tuple[int, ...]:
        """The versions of IP, its own first. To listen on every interface is to listen on both."""
        own = ipaddress.ip_address(self.host)
        if not own.is_unspecified:
            return (own.version,)
        return (4, 6) if own.version == 4 else (6, 4)

    @contextmanager
    def listening(self) -> Iterator[list[socket.socket]]:
        """On one port, a socket for each of the `versions` that this machine has."""
        with ExitStack() as stack:
            sockets = [stack.enter_context(self.bind())]
            for version in self.versions[1:]:
                with suppress(UserError):
                    other = Endpoint(ANYWHERE[version], sockets[0].getsockname()[1])
                    sockets.append(stack.enter_context(other.bind()))
            yield sockets

    def hosts(self) -> tuple[str, ...]:
        """Where others can dial this endpoint, the widest reach first, and the versions in turn."""
        if not ipaddress.ip_address(self.host).is_unspecified:
            return (self.host,)
        found = {
            ipaddress.ip_address(each.address.partition("%")[0])
            for interface in psutil.net_if_addrs().values()
            for each in interface
            if each.family in (socket.AF_INET, socket.AF_INET6)
        }
        usable = [each for each in found if not each.is_link_local]
        usable.sort(key=lambda each: (each.is_loopback, not is_public(str(each)), each.packed))
        lists = ([each for each in usable if each.version == v] for v in self.versions)
        in_turn = filter(None, chain(*zip_longest(*lists)))
        return tuple(map(str, sorted(in_turn, key=lambda each: each.is_loopback)[:8]))


async def resolve(host: str) -> list[str]:
    """The first few addresses of a name, or the address itself."""
    with suppress(ValueError):
        return [str(ipaddress.ip_address(host))]
    with suppress(OSError, UnicodeError):
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
        return [str(each[4][0]) for each in found[:4]]
    return []


def version_of(ip: str) -> int:
    return ipaddress.ip_address(ip).version


def is_public(ip: str) -> bool:
    address = ipaddress.ip_address(ip.partition("%")[0])
    address = getattr(address, "ipv4_mapped", None) or address
    return (address.is_global and not address.is_multicast) or any(address in n for n in _EXAMPLES)


class Scope:
    """The addresses that a node may dial on a peer's word.

    Once it has dealt with a public peer, no private address is among them. Any such address may
    have come from a stranger, who could aim it at the volunteer's own network.
    """

    def __init__(self) -> None:
        self.is_public = False

    def met(self, ip: str) -> None:
        self.is_public |= is_public(ip)

    def allows(self, ip: str) -> bool:
        return not self.is_public or is_public(ip)
