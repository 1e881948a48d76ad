"""A little internet of network namespaces, with homes behind NAT and no route to anywhere else."""

import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest

PUBLIC = "203.0.113.1"
_FIREWALL = """
table ip home {
    chain out { type nat hook postrouting priority 100; oifname "wan" masquerade; }
    chain through { type filter hook forward priority 0; iifname "wan" ct state new drop; }
    chain own { type filter hook input priority 0; iifname "wan" drop; }
}
"""


class Internet:
    def __init__(self):
        self.names = []

    def inside(self, name):
        return ("ip", "netns", "exec", f"intellect-{os.getpid()}-{name}")

    def run(self, name, *lines, stdin=None):
        for line in lines:
            subprocess.run([*self.inside(name), *line.split()], input=stdin, text=True, check=True)

    def add(self, name):
        subprocess.run(["ip", "netns", "add", self.inside(name)[3]], check=True)
        self.names.append(name)
        self.run(name, "ip link set lo up")
        return self.inside(name)[3]

    def add_home(self, name, number):
        router, host = self.add(f"{name}-router"), self.add(name)
        self.run(
            "public",
            f"ip link add port{number} type veth peer name wan netns {router}",
            f"ip link set port{number} master net up",
        )
        self.run(
            f"{name}-router",
            f"ip link add lan type veth peer name eth netns {host}",
            f"ip address add 203.0.113.{number}/24 dev wan",
            "ip address add 192.168.0.1/24 dev lan",
            "ip link set wan up",
            "ip link set lan up",
            "sysctl -qw net.ipv4.ip_forward=1",
        )
        self.run(f"{name}-router", "nft -f -", stdin=_FIREWALL)
        self.run(
            name,
            "ip address add 192.168.0.2/24 dev eth",
            "ip link set eth up",
            "ip route add default via 192.168.0.1",
        )


@contextmanager
def open_internet():
    if os.geteuid() or not all(map(shutil.which, ("ip", "nft", "sysctl"))):
        pytest.skip("network namespaces need root, iproute2, nftables and procps")
    internet = Internet()
    try:
        try:
            internet.add("public")
        except subprocess.CalledProcessError:
            pytest.skip("this machine does not allow network namespaces")
        internet.run(
            "public",
            "ip link add net type bridge",
            f"ip address add {PUBLIC}/24 dev net",
            "ip link set net up",
        )
        yield internet
    finally:
        for name in internet.names:
            subprocess.run(["ip", "netns", "delete", internet.inside(name)[3]], check=True)
