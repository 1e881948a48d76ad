"""`stranger.py RUN OWNER BOOTSTRAP MEMBER...` asks a run's nodes and the DHT for all it can.

It has no ticket. It prints what it got, and how many requests were refused, as JSON.
"""

import asyncio
import hashlib
import json
import ssl
import sys
import tempfile
from pathlib import Path

from node.cli.options import JoinOptions
from node.dht import entries
from node.dht.runs import record_of, runs_on_offer
from node.errors import Unavailable
from node.net.peers import Peer
from node.network import open_network
from node.protocol.envelope import Signed
from node.protocol.peer import Hardware, NodeRecord


async def probe(settings, run, owner, places):
    got, refused = [], 0
    async with open_network(settings) as network:
        await network.join(print)
        dht = network.dht
        got += [
            name
            for name in (entries.run_key(run), entries.head_key(run, owner))
            if await dht.get(name)
        ]
        got += await dht.providers(entries.run_topic(run)) + await dht.providers(entries.RUNS_TOPIC)
        got += [each.digest for each, _ in await runs_on_offer(dht, network.client, also=[owner])]
        peers = [Peer(await record_of(dht, owner, True), is_needed=True)]
        for key, host, port, certificate in places:
            if await record_of(dht, key, True):
                got.append(key)
            body = NodeRecord(0, (host,), port, certificate, (), (run,), Hardware(0, 0), "")
            peers.append(Peer(Signed(b"", "", key, body)))
        blob = f"blobs/{run}"
        for peer in peers:
            for path, body in (("head", None), ("peers", b""), ("probe", None), (blob, None)):
                try:
                    await network.client.request(peer, f"runs/{run}/{path}", 1 << 22, body)
                    got.append(path)
                except Unavailable as error:
                    refused += "HTTP 403" in str(error)
    print(json.dumps({"got": got, "refused": refused}))


def place(text):
    """From KEY@HOST:PORT. Anyone who can connect is shown the certificate."""
    key, _, address = text.partition("@")
    host, port = address.split(":")
    certificate = ssl.PEM_cert_to_DER_cert(ssl.get_server_certificate((host, int(port))))
    return key, host, int(port), hashlib.sha256(certificate).hexdigest()


if __name__ == "__main__":
    run, owner, bootstrap, *members = sys.argv[1:]
    with (
        tempfile.TemporaryDirectory() as home,
        JoinOptions(Path(home), [bootstrap]).open("node") as settings,
    ):
        asyncio.run(probe(settings, run, owner, [place(each) for each in members]))
