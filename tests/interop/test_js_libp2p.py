"""Our daemons beside `peer.js`, which shares no code with them."""

import hashlib
import json
import subprocess
from pathlib import Path

import pytest

from node.dht import entries
from node.dht.client import open_dht
from node.protocol.envelope import Key
from node.runtime.addresses import Endpoint
from tests.support.network import node_record
from tests.support.waiting import wait_for
from tests.support.weights import checkpoint, read_files, write_files

PEER = ["node", Path(__file__).with_name("peer.js")]
FILES = checkpoint(0)

pytestmark = pytest.mark.interop


def publish(commands, joining):
    (write_files(commands.folder / "steps" / "step_0", FILES) / "stable").touch()
    return commands.start("publisher", "trainer", "publish", "steps", *joining)


@pytest.fixture
def js_bootstrap():
    with subprocess.Popen([*PEER, "serve"], stdout=subprocess.PIPE) as process:
        try:
            yield ("--bootstrap", json.loads(process.stdout.readline())["address"])
        finally:
            process.kill()


def test_js_finds_a_run_in_our_dht_and_downloads_its_checkpoint(commands):
    joining = commands.bootstrap()
    _, ready = publish(commands, joining)
    wait_for(lambda: commands.json("node", "runs", "--home", "visitor", *joining))
    result = subprocess.run([*PEER, "fetch", joining[1]], capture_output=True, timeout=60)
    assert result.returncode == 0, result.stderr.decode()
    hashes = {name: hashlib.sha256(data).hexdigest() for name, data in FILES.items()}
    assert json.loads(result.stdout) == {"run": ready["run"], "hashes": hashes}


def test_our_nodes_meet_through_a_js_bootstrap(commands, js_bootstrap):
    _, ready = publish(commands, js_bootstrap)
    options = ("--out", "out", "--home", "home", "--patience", 30, *js_bootstrap)
    commands.json("node", "fetch", ready["run"], *options)
    assert read_files(commands.folder / "out") == FILES


async def test_a_js_server_keeps_our_records_and_providers_for_others(js_bootstrap):
    key = Key()
    name, record = entries.node_key(key.public), key.sign(node_record(1)).raw
    async with open_dht(key, Endpoint("127.0.0.1", 0)) as writer:
        await writer.serve([Endpoint("127.0.0.1", writer.port)])
        assert await writer.join([js_bootstrap[1]])
        await writer.put(name, record)
        await writer.provide("topic")
    async with open_dht(Key(), Endpoint("127.0.0.1", 0)) as reader:
        assert await reader.join([js_bootstrap[1]])
        assert await reader.get(name) == record
        assert await reader.providers("topic") == [key.public]
