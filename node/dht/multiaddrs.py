"""The multiaddrs that users type."""

import re

from multiaddr import Multiaddr
from multiaddr.exceptions import Error as MultiaddrError

from node.errors import UserError
from node.runtime.addresses import Endpoint

_LISTEN = re.compile(r"/ip[46]/([^/]+)/tcp/(\d+)")
_ANNOUNCE = re.compile(r"/(?:ip[46]|dns[46]?)/([0-9A-Za-z.:-]{1,253})/tcp/([1-9]\d*)")
_BOOTSTRAP = re.compile(r"/(?:ip[46]|dns[46]?)/([^/]+)/tcp/[1-9]\d*/p2p/[^/]+")


def check_announce(text: str) -> Endpoint:
    match = _match(_ANNOUNCE, text, "--announce", "/dns/node.example.org/tcp/4600")
    return Endpoint(match[1], int(match[2]))


def check_bootstraps(addresses: list[str]) -> list[str]:
    example = "/ip4/203.0.113.7/tcp/4600/p2p/12D3KooW..., as intellect-bootstrap prints it"
    return [_match(_BOOTSTRAP, text, "--bootstrap", example)[0] for text in addresses]


def choose_endpoint(listen: str | None, bootstraps: list[str], port: int = 0) -> Endpoint:
    """Where to listen: as given, or on every interface unless the whole swarm is on loopback."""
    if listen is not None:
        match = _match(_LISTEN, listen, "--listen", "/ip4/0.0.0.0/tcp/4600")
        return Endpoint(match[1], int(match[2]))
    if bootstraps and all(each.startswith("/ip6/::1/") for each in bootstraps):
        return Endpoint("::1", port)
    if bootstraps and all(each.startswith("/ip4/127.") for each in bootstraps):
        return Endpoint("127.0.0.1", port)
    only_ip6 = bootstraps and all(each.startswith(("/ip6/", "/dns6/")) for each in bootstraps)
    return Endpoint("::" if only_ip6 else "0.0.0.0", port)


def _match(pattern: re.Pattern[str], text: str, flag: str, example: str) -> re.Match[str]:
    try:
        if match := pattern.fullmatch(text.strip()):
            Multiaddr(match[0]).to_bytes()
            return match
        cause = ""
    except (MultiaddrError, ValueError) as error:
        cause = f" ({error})"
    raise UserError(f"bad {flag} address {text!r}{cause}; expected one like {example}")
