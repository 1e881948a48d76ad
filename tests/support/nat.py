"""A little internet of network namespaces, with homes behind NAT and no route to anywhere else."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest

PUBLIC, PUBLIC6 = "203.0.113.1", "2001:db8::1"
# What each kind of router does to an outgoing connection's port.
_NATS = {
    "preserving": "masquerade",
    "mapping": "meta l4proto tcp masquerade to :20000-29999",
    "symmetric": "masquerade fully-random",
}
_FIREWALL = """
table inet home {
    chain out { type nat hook postrouting priority 100; meta nfproto ipv4 oifname "wan" %s; }
    chain through {
        type filter hook forward priority 0;
        iifname "wan" ct state new ct status & dnat == 0 drop
    }
    chain own { type filter hook input priority 0; iifname "wan" meta l4proto tcp %s; }
}
"""
_GATEWAY = """
ext_ifname=wan
listening_ip=lan
enable_natpmp=no
enable_upnp=yes
secure_mode=no
uuid=00000000-0000-0000-0000-000000000001
upnp_table_name=upnp
upnp_nat_table_name=upnp
"""
_GATEWAY_CHAINS = """
table inet upnp {
    chain miniupnpd {}
    chain prerouting_miniupnpd {}
    chain postrouting_miniupnpd {}
    chain before { type nat hook prerouting priority -100; jump prerouting_miniupnpd; }
}
"""
_NEIGHBOUR = """
import miniupnpc
router = miniupnpc.UPnP()
router.discover()
router.selectigd()
router.addportmapping({port}, "TCP", "192.168.0.3", {port}, "a neighbour", "", 600)
"""


class Internet:
    """Hosts and homes have a `number`, which ends their public address: 203.0.113.N."""

    def __init__(self, prefix="203.0.113"):
        self.names = []
        self.prefix = prefix

    def inside(self, name):
        return ("ip", "netns", "exec", f"intellect-{os.getpid()}-{name}")

    def run(self, name, *lines, stdin=None):
        for line in lines:
            subprocess.run([*self.inside(name), *line.split()], input=stdin, text=True, check=True)

    def add(self, name):
        subprocess.run(["ip", "netns", "add", self.inside(name)[3]], check=True)
        self.names.append(name)
        self.run(name, "ip link set lo up", "sysctl -qw net.ipv6.conf.default.accept_dad=0")
        return self.inside(name)[3]

    def add_host(self, name, number, versions=(4,), megabits=None):
        """With nothing in front of it. In IPv6 it is 2001:db8::N."""
        self.run(
            "public",
            f"ip link add port{number} type veth peer name wan netns {self.add(name)}",
            f"ip link set port{number} master net up",
        )
        self.run(name, "ip link set wan up")
        if 4 in versions:
            self.run(name, f"ip address add {self.prefix}.{number}/24 dev wan")
        if 6 in versions:
            self.run(name, f"ip address add 2001:db8::{number}/64 dev wan")
            self.run(name, f"ip route add default via {PUBLIC6}")
        if megabits:
            limit = f"rate {megabits}mbit burst 32kb latency 50ms"
            self.run(name, f"tc qdisc add dev wan root tbf {limit}")

    def add_home(
        self, name, number, nat="preserving", versions=(4,), megabits=None, stranger="drop"
    ):
        """In IPv6 it is 2001:db8:N::2, behind the router's firewall."""
        router = f"{name}-router"
        self.add_host(router, number, versions, megabits)
        self.run(
            router,
            f"ip link add lan type veth peer name eth netns {self.add(name)}",
            "ip link set lan up",
            "sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1",
        )
        self.run(router, "nft -f -", stdin=_FIREWALL % (_NATS[nat], stranger))
        self.run(name, "ip link set eth up")
        if 4 in versions:
            self.run(router, "ip address add 192.168.0.1/24 dev lan")
            self.run(name, "ip address add 192.168.0.2/24 dev eth")
            self.run(name, "ip route add default via 192.168.0.1")
        if 6 in versions:
            lan = f"2001:db8:{number}:"
            self.run("public", f"ip route add {lan}:/64 via 2001:db8::{number}")
            self.run(router, f"ip address add {lan}:1/64 dev lan")
            self.run(
                name, f"ip address add {lan}:2/64 dev eth", f"ip route add default via {lan}:1"
            )

    @contextmanager
    def gateway(self, name, folder):
        """miniupnpd on a home's router. Yields a function that lists the router's rules."""
        if not shutil.which("miniupnpd"):
            pytest.skip("a UPnP gateway needs miniupnpd")
        router = f"{name}-router"
        self.run(router, "nft -f -", stdin=_GATEWAY_CHAINS)
        config = folder / "miniupnpd.conf"
        config.write_text(_GATEWAY)
        line = ["miniupnpd", "-d", "-f", config, "-P", folder / "miniupnpd.pid"]
        with (
            (folder / "miniupnpd.txt").open("w") as log,
            subprocess.Popen([*self.inside(router), *line], stderr=log) as daemon,
        ):
            try:
                rules = [*self.inside(router), "nft", "list", "ruleset"]
                yield lambda: subprocess.check_output(rules, text=True)
            finally:
                daemon.terminate()

    def take_outer_port(self, name, port):
        """Has another machine of this home get the port from the gateway."""
        script = _NEIGHBOUR.format(port=port)
        subprocess.run([*self.inside(name), sys.executable, "-c", script], check=True)

    def renumber(self, name, number):
        """As a provider does, with no word to anybody. Of a home, name its router."""
        self.run(name, "ip -4 address flush dev wan")
        self.run(name, f"ip address add {self.prefix}.{number}/24 dev wan")

    def sent(self, name, link="wan"):
        """Bytes, with their headers."""
        line = [*self.inside(name), "ip", "-json", "-stats", "link", "show", link]
        return json.loads(subprocess.check_output(line))[0]["stats64"]["tx"]["bytes"]

    def count(self, name, match):
        """Returns a function that says how many packets have since come in that fit the match."""
        table = f"seen{len(self.names)}{abs(hash(match))}"
        chain = f"chain each {{ type filter hook prerouting priority -300; {match} counter; }}"
        self.run(name, "nft -f -", stdin=f"table inet {table} {{ {chain}; }}")

        def packets():
            line = [*self.inside(name), "nft", "list", "table", "inet", table]
            return int(subprocess.check_output(line, text=True).split("packets ")[1].split()[0])

        return packets


@contextmanager
def open_internet(prefix="203.0.113"):
    if os.geteuid() or not all(map(shutil.which, ("ip", "nft", "sysctl"))):
        pytest.skip("network namespaces need root, iproute2, nftables and procps")
    internet = Internet(prefix)
    try:
        try:
            internet.add("public")
        except subprocess.CalledProcessError:
            pytest.skip("this machine does not allow network namespaces")
        internet.run(
            "public",
            "ip link add net type bridge",
            f"ip address add {prefix}.1/24 dev net",
            f"ip address add {PUBLIC6}/64 dev net",
            "sysctl -qw net.ipv6.conf.all.forwarding=1",
            "ip link set net up",
        )
        yield internet
    finally:
        for name in internet.names:
            subprocess.run(["ip", "netns", "delete", internet.inside(name)[3]], check=True)
