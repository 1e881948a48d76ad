"""What a node says about itself."""

from typing import Annotated, Literal

from msgspec import Meta

from node.protocol.envelope import Record
from node.protocol.fields import Count, Digest, Fields, GiB, KiB, Name

Role = Literal["inference", "validator", "relay", "trainer"]
Roles = Annotated[tuple[Role, ...], Meta(max_length=4)]
# An IP address or a DNS name. It goes into URLs, so nothing else may pass.
Host = Annotated[str, Meta(pattern=r"\A[0-9A-Za-z.:-]{1,253}\Z")]


class Hardware(Fields, frozen=True):
    cores: Count
    memory: Count
    gpu: Name = ""
    gpu_memory: Count = 0

    def lacks(self, needs: "Hardware | None") -> str | None:
        for name in ("memory", "gpu_memory"):
            if needs and (has := getattr(self, name)) < (least := getattr(needs, name)):
                kind = "GPU memory" if name == "gpu_memory" else name
                return (
                    f"the run needs {least / GiB:.0f} GiB of {kind}, and this has {has / GiB:.0f}"
                )
        return None


class NodeRecord(Record, frozen=True):
    """Where a node's HTTPS server is, and the certificate to expect there."""

    KIND = "node"
    LIMIT = 4 * KiB

    sequence: Count
    hosts: Annotated[tuple[Host, ...], Meta(min_length=1, max_length=8)]
    port: Annotated[int, Meta(ge=1, le=65535)]
    certificate: Digest
    roles: Roles
    runs: Annotated[tuple[Digest, ...], Meta(max_length=8)]
    hardware: Hardware
    version: Name


class Pass(Record, frozen=True):
    """Shows a client's key to the one server that holds this certificate, and to no other."""

    KIND = "pass"
    LIMIT = 1 * KiB

    certificate: Digest
