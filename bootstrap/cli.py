"""`intellect-bootstrap`."""

import logging

from node.command import (
    BootstrapOption,
    HomeOption,
    JsonOption,
    ListenOption,
    emit,
    new_app,
    run_app,
    run_until_stopped,
)
from node.dht.addresses import Endpoint, check_bootstraps, choose_endpoint
from node.home import Home, default_home

DEFAULT_PORT = 4600

app = new_app("An entry point to the DHT. It holds no power over any run.")
log = logging.getLogger(__name__)


@app.command()
def start(
    home: HomeOption = None,
    listen: ListenOption = None,
    bootstrap: BootstrapOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run a DHT entry point, and print the address that others pass as --bootstrap."""
    given = check_bootstraps(bootstrap or [])
    with Home(home or default_home("bootstrap")) as opened:
        peers = opened.bootstraps(given)
        endpoint = choose_endpoint(listen, peers, DEFAULT_PORT)
        run_until_stopped(_serve(opened, endpoint, peers, as_json))


async def _serve(home: Home, endpoint: Endpoint, peers: list[str], as_json: bool) -> None:
    from node.dht.client import open_dht

    async with open_dht(home.key, endpoint) as dht:
        emit(as_json, f"Ready. Join with --bootstrap {dht.address}", address=dht.address)
        await dht.join_patiently(peers, log.info)
        await dht.stay_joined(peers)


def main() -> None:
    run_app(app)
