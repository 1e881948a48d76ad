"""Hosts in network namespaces of their own, on one bridge, with no route to anywhere else.

Needs root and iproute2. Everything is removed afterwards.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import smoke

HUB = 250


class Lab:
    """Hosts, numbered from 1, and a hub that runs the bootstrap and has no limit on its link."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.namespaces: list[str] = []
        self._processes: list[subprocess.Popen] = []

    def address(self, host: int) -> str:
        return f"10.77.0.{host}"

    def build(self, hosts: int, megabits: int | None) -> None:
        hub = self._add(HUB)
        _run(f"ip -n {hub} link add eth type bridge")
        for host in range(1, hosts + 1):
            name = self._add(host)
            _run(f"ip -n {hub} link add port{host} type veth peer name eth netns {name}")
            _run(f"ip -n {hub} link set port{host} master eth up")
            if megabits:
                limit = f"rate {megabits}mbit burst 256kb latency 50ms"
                _run(f"tc -n {name} qdisc add dev eth root tbf {limit}")
        for host in (HUB, *range(1, hosts + 1)):
            _run(f"ip -n {self._name(host)} address add {self.address(host)}/24 dev eth")
            _run(f"ip -n {self._name(host)} link set eth up")

    def python(self, host: int, *arguments: object) -> subprocess.Popen:
        """Its standard error goes to `log(host)`."""
        command = ["ip", "netns", "exec", self._name(host), sys.executable, *map(str, arguments)]
        with (self.folder / f"{host}.log").open("w") as log:
            pipe = subprocess.PIPE
            process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, text=True)
        self._processes.append(process)
        return process

    def command(self, host: int, package: str, *arguments: object) -> subprocess.Popen:
        """One of our commands, with a home of its own."""
        home = f"--home={self.folder}/home-{host}"
        listen = f"--listen=/ip4/{self.address(host)}/tcp/0"
        return self.python(host, "-m", package, *arguments, home, listen, "--json")

    def publish(self, folder: Path) -> tuple[subprocess.Popen, Callable[..., subprocess.Popen]]:
        """A publisher on host 1, and a function of (host, step) that fetches to `out-HOST`."""
        joining = ("--bootstrap", read(self.command(HUB, "bootstrap", "start"))["address"])
        publisher = self.command(1, "trainer", "publish", folder, *joining)
        run = read(publisher)["run"]

        def fetch(host: int, step: int) -> subprocess.Popen:
            wanted = ("--step", step, "--out", self.folder / f"out-{host}")
            return self.command(host, "node", "fetch", run, *wanted, *joining)

        return publisher, fetch

    def log(self, host: int) -> str:
        return (self.folder / f"{host}.log").read_text()

    def traffic(self, host: int) -> tuple[int, int]:
        """Bytes received and sent on the host's link, headers and all."""
        (link,) = json.loads(_run(f"ip -n {self._name(host)} -json -stats link show eth"))
        return link["stats64"]["rx"]["bytes"], link["stats64"]["tx"]["bytes"]

    def cpu_seconds(self) -> float:
        """Also of the processes that have ended, since they are waited for only on closing."""
        return sum(sum(psutil.Process(each.pid).cpu_times()[:4]) for each in self._processes)

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            process.communicate()
        for name in self.namespaces:
            _run(f"ip netns delete {name}")

    def _name(self, host: int) -> str:
        return f"intellect-{os.getpid()}-{host}"

    def _add(self, host: int) -> str:
        name = self._name(host)
        _run(f"ip netns add {name}")
        self.namespaces.append(name)
        _run(f"ip -n {name} link set lo up")
        return name


@contextmanager
def open_lab(hosts: int, megabits: int | None = None) -> Iterator[Lab]:
    smoke.need_namespaces("tc")
    with tempfile.TemporaryDirectory() as folder:
        lab = Lab(Path(folder))
        try:
            lab.build(hosts, megabits)
            yield lab
        finally:
            lab.close()


def read(process: subprocess.Popen) -> dict:
    line = process.stdout.readline()
    if not line:
        raise RuntimeError(f"{process.args!r} exited with {process.wait()}")
    return json.loads(line)


def wait_for(condition: Callable[[], object], seconds: float = 600) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.02)


def safetensors_header(name: str, dtype: str, count: int, size: int) -> bytes:
    header = json.dumps({name: {"dtype": dtype, "shape": [count], "data_offsets": [0, size]}})
    return len(header).to_bytes(8, "little") + header.encode()


def _run(command: str) -> str:
    return subprocess.run(command.split(), check=True, stdout=subprocess.PIPE, text=True).stdout
