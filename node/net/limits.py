"""Who may ask a server for how much: the work of a firewall and a reverse proxy. No I/O."""

import base64
import ipaddress
import time
from collections.abc import Callable, Container
from functools import lru_cache

from node.bounded import keep_newest
from node.errors import Refused
from node.net.blocklist import Blocklist
from node.protocol.envelope import Record, kind_of, verify
from node.protocol.peer import Pass
from node.protocol.pool import Heartbeat, Invite, open_message
from node.protocol.run import RunId
from node.protocol.tickets import Join

# Requests a second, with bursts of twice as many. Several nodes may share an address.
KEY_RATE = 300.0
ADDRESS_RATE = 1000.0
#: The largest RPC of a key that shows no invite to a private run.
MAX_JOIN_SIZE = Heartbeat.LIMIT + 256
_MAX_BUCKETS = 50_000


class RateLimit:
    """A token bucket for each caller, kept as the time at which it will be full again."""

    def __init__(
        self, rate: float, clock: Callable[[], float] = time.monotonic, burst: int | None = None
    ) -> None:
        self._rate = rate
        self._slack = burst / rate if burst else 2.0
        self._clock = clock
        self._full_at: dict[str, float] = {}

    def spend(self, caller: str) -> None:
        now = self._clock()
        full_at = max(now, self._full_at.get(caller, now)) + 1 / self._rate
        if full_at > now + self._slack:
            raise Refused("rate-limit", f"more than {self._rate:g} requests a second")
        self._full_at.pop(caller, None)
        self._full_at[caller] = full_at
        keep_newest(self._full_at, _MAX_BUCKETS)


class Guard:
    """Checks each request's address, pass and rate before a route sees it."""

    def __init__(
        self, certificate: str, blocklist: Blocklist, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._certificate = certificate
        self._blocklist = blocklist
        self._addresses = RateLimit(ADDRESS_RATE, clock)
        self._keys = RateLimit(KEY_RATE, clock)

    def admit(self, address: str, authorization: str, owner: str, banned: Container[str]) -> str:
        """The caller's key. The address is judged first, since a signature is dearer to check."""
        if self._blocklist.has_address(address):
            raise Refused("blocked", "this node does not serve your address")
        self._addresses.spend(network_of(address))
        key = _key_of(authorization, self._certificate)
        if key in self._blocklist.keys or key in banned:
            raise Refused("blocked", "this node does not serve your key")
        if key != owner:  # It speaks for the whole pool.
            self._keys.spend(key)
        return key


@lru_cache(4096)
def network_of(address: str) -> str:
    """One subscriber has an IPv4 address, but a whole IPv6 /64."""
    return str(ipaddress.ip_network((address, 64), False)) if ":" in address else address


def subnet_of(address: str | None) -> str:
    """The /24 or /48, by which admissions are counted. Empty for loopback, which has no limit."""
    if not address or ipaddress.ip_address(address).is_loopback:
        return ""
    return str(ipaddress.ip_network((address, 48 if ":" in address else 24), False))


def check_invite(header: str, key: str, run: RunId, invites_from: int) -> None:
    invite = _invite_in(header, run.digest, run.signer) if header else None
    if invite is None or invite.key != key:
        raise Refused("not-invited", "this run is served to the members of its pool only")
    if invite.bans < invites_from:
        raise Refused("not-invited", "the invite has expired; a heartbeat brings a new one")


def check_join(message: bytes, key: str, run: RunId) -> None:
    """With no invite, a key may only ask for one, and only for itself: the reply is for members."""
    raw = next(iter(open_message(message).records), b"")
    kinds: dict[str, type[Record]] = {Join.KIND: Join, Heartbeat.KIND: Heartbeat}
    kind = kinds.get(kind_of(raw))
    if kind is None:
        raise Refused("not-invited", "this run is served to the members of its pool only")
    verify(raw, kind, run.digest, key)


@lru_cache(4096)
def _invite_in(header: str, run_id: str, owner: str) -> Invite:
    return verify(_decode(header), Invite, run_id, owner).body


@lru_cache(4096)
def _key_of(authorization: str, certificate: str) -> str:
    if not authorization.startswith("Pass "):
        raise Refused("no-pass", "the Authorization header must hold a pass")
    signed = verify(_decode(authorization.removeprefix("Pass ")), Pass)
    if signed.body.certificate != certificate:
        raise Refused("forged", "the pass is for another server")
    return signed.signer


def _decode(header: str) -> bytes:
    try:
        return base64.b64decode(header, validate=True)
    except ValueError:
        raise Refused("malformed", "a header is not Base64") from None
