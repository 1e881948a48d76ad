"""What a node says about itself."""

import ipaddress
from typing import Annotated, Literal

from msgspec import Meta

from node.protocol.envelope import Record
from node.protocol.fields import Count, Digest, Fields, GiB, KiB, Name, PublicKey
from node.protocol.version import UNNUMBERED

Role = Literal["inference", "validator", "relay", "trainer"]
Roles = Annotated[tuple[Role, ...], Meta(max_length=4)]
# An IP address or a DNS name. It goes into URLs, so nothing else may pass.
HostName = Annotated[str, Meta(pattern=r"\A[0-9A-Za-z.:-]{1,253}\Z")]
Port = Annotated[int, Meta(ge=1, le=65535)]
MAX_RENDEZVOUS = 6
MAX_OWN_RELAYS = 8


class Hardware(Fields, frozen=True):
    """What a machine has, or what a run needs of one. Memory is in bytes."""

    cores: Count
    memory: Count
    gpu: Name = ""
    gpu_memory: Count = 0

    def lacks(self, needs: "Hardware | None") -> str | None:
        if needs is None:
            return None
        for kind, has, least in (
            ("memory", self.memory, needs.memory),
            ("GPU memory", self.gpu_memory, needs.gpu_memory),
        ):
            if has < least:
                return (
                    f"the run needs {least / GiB:.0f} GiB of {kind}, and this has {has / GiB:.0f}"
                )
        return None


class Address(Fields, frozen=True):
    ip: Annotated[str, Meta(pattern=r"\A[0-9a-f.:]{2,45}\Z")]
    port: Port

    def __post_init__(self) -> None:
        if getattr(ipaddress.ip_address(self.ip), "ipv4_mapped", None):
            raise ValueError("an IPv4 address is written as IPv6")

    @property
    def version(self) -> int:
        return 6 if ":" in self.ip else 4


class DhtServer(Address, frozen=True):
    """One address of a peer that serves the DHT."""

    key: PublicKey


class NodeRecord(Record, frozen=True):
    """Where a node's HTTPS server is, and the certificate to expect there.

    A peer that cannot connect to any of the `hosts` may ask a `rendezvous` server for a hole punch.
    """

    KIND = "node"
    LIMIT = 4 * KiB

    sequence: Count
    hosts: Annotated[tuple[HostName, ...], Meta(max_length=8)]
    port: Port
    certificate: Digest
    roles: Roles
    runs: Annotated[tuple[Digest, ...], Meta(max_length=8)]
    hardware: Hardware
    version: Name
    protocol: Count = UNNUMBERED
    rendezvous: Annotated[tuple[DhtServer, ...], Meta(max_length=MAX_RENDEZVOUS)] = ()
    #: A dial-back did not reach it, so it has `hosts` only in another IP version.
    behind_nat: bool = False
    #: Of an owner: whether its run is private, and the relays through which a newcomer may ask.
    private: bool = False
    relays: Annotated[tuple[PublicKey, ...], Meta(max_length=MAX_OWN_RELAYS)] = ()
    #: Of a newcomer that offers to relay for an owner whom it cannot reach: that it has a ticket.
    proof: Digest | None = None


class Pass(Record, frozen=True):
    """Shows a client's key to the one server that holds this certificate, and to no other."""

    KIND = "pass"
    LIMIT = 1 * KiB

    certificate: Digest
