"""A daemon's reachability on loopback, with a real bootstrap."""

from contextlib import AsyncExitStack

import pytest

from node.cli.options import JoinOptions
from node.dht.client import open_dht
from node.errors import UserError
from node.nat import dial_back
from node.nat.services import NatServices
from node.network import open_network
from node.protocol.envelope import Key
from node.runtime.addresses import Endpoint
from tests.support.waiting import eventually


@pytest.fixture
async def joined(tmp_path):
    async with AsyncExitStack() as stack:
        opening = open_dht(Key(), Endpoint("127.0.0.1", 0), services=NatServices())
        entry = await stack.enter_async_context(opening)
        await entry.serve([Endpoint("127.0.0.1", entry.port)])

        async def join(**options):
            settings = JoinOptions(tmp_path, [entry.address], **options).open("node")
            network = await stack.enter_async_context(open_network(stack.enter_context(settings)))
            await network.join(print)
            return network, entry

        yield join


async def unanswered(*_):
    return False


async def test_a_node_withdraws_only_after_two_failed_tests_and_comes_back(joined, monkeypatch):
    network, entry = await joined()
    assert network.nat.describe().kinds == {"ipv4": "public"}
    monkeypatch.setattr(dial_back, "_answers", unanswered)
    await network.nat.monitor.test()
    assert network.hosts == ("127.0.0.1",)
    await network.nat.monitor.test()
    await network.nat.rendezvous.settled()
    report = network.nat.describe()
    assert (network.hosts, report.kinds) == ((), {"ipv4": "firewall"})
    assert "rendezvous servers: 1" in report.reached
    assert "have the firewall admit" in report.advice

    monkeypatch.undo()
    await network.nat.monitor.test()
    await eventually(lambda: not entry.metrics["waiting_peers"])
    assert (network.hosts, network.nat.rendezvous.addresses) == (("127.0.0.1",), ())


async def test_an_outbound_only_node_is_not_tested_and_waits_nowhere(joined):
    network, entry = await joined(outbound_only=True)
    await network.nat.rendezvous.settled()
    assert (network.nat.hole_puncher, network.hosts, network.dht.hides) == (None, (), True)
    assert (entry.metrics["waiting_peers"], entry.metrics["dht_peers"]) == (0, 0)


async def test_a_port_mapping_is_refused_where_it_would_break_a_promise(joined):
    with pytest.raises(UserError, match="--upnp cannot go with --outbound-only"):
        await joined(outbound_only=True, upnp=True)
