"""Routers that miniupnpd cannot play. `test_homes.py` has a real one, with a port that is taken."""

import pytest

from node.cli.options import JoinOptions
from node.nat.upnp import open_mapping
from node.network import open_network

OURS = "192.168.0.2"


class Router:
    """What `miniupnpc.UPnP` is used for. It raises a plain `Exception`, as that does."""

    lanaddr = OURS

    def __init__(self, only_permanent):
        self.only_permanent = only_permanent
        self.table = {}

    def discover(self): ...
    def selectigd(self): ...

    def externalipaddress(self):
        return "11.0.0.5"

    def addportmapping(self, outer, protocol, host, inner, description, remote, lease):
        if self.table.get(outer, (host,))[0] != host:
            raise Exception("ConflictInMappingEntry")
        if lease and self.only_permanent:
            raise Exception("OnlyPermanentLeasesSupported")
        self.table[outer] = (host, inner, lease)

    def deleteportmapping(self, outer, protocol):
        del self.table[outer]


@pytest.mark.parametrize(("only_permanent", "lease"), [(False, 3600), (True, 0)])
async def test_a_taken_port_gets_another_which_stays_and_is_given_back(
    only_permanent, lease, monkeypatch
):
    router = Router(only_permanent)
    monkeypatch.setattr("miniupnpc.UPnP", lambda: router)
    neighbours = {4601: ("192.168.0.3", 4601, 0)}
    router.table |= neighbours
    async with open_mapping((4600, 4601)) as mapping:
        other = mapping.outer[4601]
        await mapping.renew()
        assert (mapping.ip, mapping.outer) == ("11.0.0.5", {4600: 4600, 4601: other})
        assert router.table == neighbours | {4600: (OURS, 4600, lease), other: (OURS, 4601, lease)}
    assert router.table == neighbours


@pytest.mark.parametrize(
    ("taken", "hosts"), [(False, ("11.0.0.5", "127.0.0.1")), (True, ("11.0.0.5",))]
)
async def test_the_routers_other_port_is_not_given_for_the_machines_own_address(
    taken, hosts, tmp_path, monkeypatch
):
    monkeypatch.setattr("miniupnpc.UPnP", lambda: router)
    router = Router(only_permanent=False)
    with JoinOptions(tmp_path, listen="/ip4/127.0.0.1/tcp/0", upnp=True).open("node") as settings:
        async with open_network(settings) as network:
            own = network.server.port
            monitor = network.nat.monitor
            if taken:
                router.table[own] = ("192.168.0.3", own, 0)
                await monitor.mapping.renew()
            await monitor.test()
            assert (network.hosts, monitor.outer_port(own) != own) == (hosts, taken)
