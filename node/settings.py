"""How the user has asked a daemon to join a swarm. `node.cli.options` fills these in."""

from dataclasses import dataclass

from node.errors import UserError
from node.net.blocklist import Blocklist
from node.runtime.addresses import Endpoint
from node.runtime.home import Home


@dataclass(frozen=True)
class Settings:
    """`max_upload` is in bytes a second, and `max_disk` in bytes."""

    home: Home
    bootstraps: list[str]
    endpoint: Endpoint
    https_port: int
    announce: Endpoint | None
    outbound_only: bool
    monitor: Endpoint
    max_upload: float | None
    max_disk: int | None
    blocklist: Blocklist
    maps_ports: bool = False

    def require_bootstrap(self) -> None:
        if not self.bootstraps:
            raise UserError(
                "no bootstrap is known; pass --bootstrap with the address from the run's owner, "
                "or from your own 'intellect-bootstrap start'"
            )
