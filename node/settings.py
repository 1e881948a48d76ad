"""How the user has asked a daemon to join a swarm. `node.cli.options` fills these in."""

from dataclasses import dataclass

from node import commands
from node.errors import UserError
from node.net.blocklist import Blocklist
from node.protocol.envelope import Key
from node.runtime.addresses import Endpoint
from node.runtime.home import Home


@dataclass(frozen=True)
class Settings:
    """A daemon's network options. `max_upload` is in bytes a second, and `max_disk` in bytes."""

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
    #: The key to be known by in a run, for a command that does not run in that key's own home.
    member_key: Key | None = None

    @property
    def key(self) -> Key:
        return self.member_key or self.home.key

    def require_bootstrap(self) -> None:
        if not self.bootstraps:
            raise UserError(
                "no bootstrap is known; pass the --ticket or the --bootstrap that the run's owner "
                f"gave you, or the address of your own `{commands.start_bootstrap()}`"
            )
