"""`intellect-bootstrap`."""

import logging
from typing import Annotated

import typer

from node.cli.command import (
    BootstrapOption,
    HomeOption,
    JsonOption,
    ListenOption,
    new_app,
    run_app,
    run_until_stopped,
)
from node.cli.options import AnnounceOption, MonitorOption, check_monitor
from node.dht.multiaddrs import check_announce, check_bootstraps, choose_endpoint
from node.runtime.addresses import Endpoint, is_public
from node.runtime.home import Home, default_home
from node.runtime.output import emit

DEFAULT_PORT = 4600

app = new_app("An entry point to the DHT. It holds no power over any run.")
log = logging.getLogger(__name__)


@app.command()
def start(
    home: HomeOption = None,
    listen: ListenOption = None,
    bootstrap: BootstrapOption = None,
    announce: AnnounceOption = None,
    monitor: MonitorOption = "127.0.0.1:0",
    max_connections: Annotated[
        int, typer.Option(min=10, metavar="N", help="Near this, some are closed to make room.")
    ] = 900,
    as_json: JsonOption = False,
) -> None:
    """Run a DHT entry point, and print the address that others pass as --bootstrap."""
    given = check_bootstraps(bootstrap or [])
    watched = check_monitor(monitor)
    outside = check_announce(announce) if announce else None
    with Home(home or default_home("bootstrap")) as opened:
        peers = opened.bootstraps(given)
        endpoint = choose_endpoint(listen, peers, DEFAULT_PORT)

        async def serve() -> None:
            from node.dht.client import open_dht
            from node.nat.services import NatServices
            from node.runtime.monitor import open_monitor

            services = NatServices(max_connections)
            async with (
                open_dht(opened.key, endpoint, None, max_connections, services) as dht,
                open_monitor(watched, [lambda: dht.metrics]) as health,
            ):
                own = [Endpoint(host, dht.port) for host in endpoint.hosts()]
                await dht.serve([outside] if outside else own)
                # The versions come in turn, so the second address is the best of the other one.
                others = [] if outside else [e for e in own[1:2] if is_public(e.host)]
                addresses = [dht.address, *map(dht.address_at, others)]
                text = f"Ready. Join with --bootstrap {' or '.join(addresses)}"
                emit(as_json, text, address=dht.address, addresses=addresses, monitor=health.url)
                if not await dht.join(peers, opened.peers) and peers:
                    log.info("no other bootstrap answers yet; serving, and trying them again")
                await dht.stay_joined(peers, opened.remember_peers)

        run_until_stopped(serve())


def main() -> None:
    run_app(app)
