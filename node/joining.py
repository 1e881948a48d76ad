"""The options of every command that joins a swarm, checked before anything starts."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from node.dht.addresses import Endpoint, check_bootstraps, choose_endpoint
from node.errors import UserError
from node.home import Home
from node.transfer.blocklist import Blocklist

HttpsPortOption = Annotated[
    int,
    typer.Option(min=0, max=65535, metavar="PORT", help="On the host of --listen. 0 picks one."),
]
MaxUploadOption = Annotated[
    float | None, typer.Option(metavar="MBIT", help="Send at most this many Mbit/s.")
]
MaxDiskOption = Annotated[
    float | None, typer.Option(metavar="GB", help="Keep at most this many GB of checkpoints.")
]
BlockOption = Annotated[
    list[str] | None,
    typer.Option(metavar="PEER", help="A key, IP address or network to shun. Repeatable."),
]


@dataclass(frozen=True)
class Joining:
    """`max_upload` is in bytes a second, and `max_disk` in bytes."""

    home: Home
    bootstraps: list[str]
    endpoint: Endpoint
    https_port: int
    max_upload: float | None
    max_disk: int | None
    blocklist: Blocklist

    def require_bootstrap(self) -> None:
        if not self.bootstraps:
            raise UserError(
                "no bootstrap is known; pass --bootstrap with the address from the run's owner, "
                "or from your own 'intellect-bootstrap start'"
            )


@contextmanager
def joining_from(
    home: Path,
    bootstrap: list[str] | None,
    listen: str | None,
    https_port: int,
    max_upload: float | None,
    max_disk: float | None,
    block: list[str] | None,
) -> Iterator[Joining]:
    given, blocklist = check_bootstraps(bootstrap or []), Blocklist(block or [])
    # Below 1 Mbit/s, peers would give up on a shard before it had arrived.
    if max_upload is not None and not 1 <= max_upload < math.inf:
        raise UserError("--max-upload takes a number of Mbit/s, at least 1")
    if max_disk is not None and not 0 < max_disk < math.inf:
        raise UserError("--max-disk takes a number of GB above 0")
    with Home(home) as opened:
        bootstraps = opened.bootstraps(given)
        yield Joining(
            opened,
            bootstraps,
            choose_endpoint(listen, bootstraps),
            https_port,
            None if max_upload is None else max_upload * 1e6 / 8,
            None if max_disk is None else int(max_disk * 1e9),
            blocklist,
        )
