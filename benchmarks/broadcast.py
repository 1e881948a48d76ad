"""Random bytes to every node, beside libtorrent and shardcast. Needs root.

    .venv/bin/python benchmarks/broadcast.py --nodes 4 --megabits 100
    .venv/bin/python benchmarks/broadcast.py --nodes 12 --megabits 50 --peers shardcast

Every host's uplink is limited with tc tbf. The clock starts when the origin has hashed the file
and all downloaders are running and connected, and stops when the last one holds a checked copy.
Ours is `intellect-node fetch`, whose copy is also synced to disk. `super-seeding` is libtorrent in
that mode. shardcast's clients cannot serve each other, so it has only the origin. The CPU time is
that of all hosts' processes while the clock runs, for each gigabyte that a node receives.
"""

import argparse
import filecmp
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import smoke
from lab import Lab, open_lab, read, safetensors_header, wait_for

PEER = Path(__file__).with_name("broadcast_peers.py")


def ours(lab: Lab, hosts: range, file: Path) -> Callable[[], None]:
    publisher, fetch = lab.publish(file.parents[1])
    for host in hosts:
        fetch(host, 0)
    wait_for(lambda: all("waiting for step" in lab.log(host) for host in hosts))
    (file.parent / "stable").touch()
    read(publisher)
    return lambda: wait_for(lambda: all((lab.folder / f"out-{host}").exists() for host in hosts))


def theirs(name: str, lab: Lab, hosts: range, file: Path) -> Callable[[], None]:
    def start(host: int, role: str):
        others = [lab.address(other) for other in range(1, host)]
        folder = lab.folder / f"out-{host}"
        process = lab.python(host, PEER, name, role, file, folder, lab.address(host), *others)
        read(process)
        return process

    def download() -> None:
        for process in downloaders:
            print(file=process.stdin, flush=True)
        for process in downloaders:
            read(process)

    start(1, "origin")
    downloaders = [start(host, "downloader") for host in hosts]
    return download


def measure(name: str, nodes: int, megabits: int, size: int) -> tuple[float, float, float]:
    """The seconds, the copies that the origin sent, and the CPU seconds a gigabyte."""
    with open_lab(nodes + 1, megabits) as lab:
        hosts = range(2, nodes + 2)
        file = lab.folder / "source" / "step_0" / "model.safetensors"
        file.parent.mkdir(parents=True)
        file.write_bytes(safetensors_header("noise", "U8", size, size) + os.urandom(size))
        os.sync()
        download = ours(lab, hosts, file) if name == "ours" else theirs(name, lab, hosts, file)
        started = time.monotonic()
        cpu_before = lab.cpu_seconds()
        download()
        seconds = time.monotonic() - started
        cpu = lab.cpu_seconds() - cpu_before
        copies = (lab.folder / f"out-{host}" / file.name for host in hosts)
        assert all(filecmp.cmp(file, copy, shallow=False) for copy in copies)
        return seconds, lab.traffic(1)[1] / size, cpu / (nodes * size / 1e9)


def smoke_arguments() -> list[str]:
    peers = []
    if smoke.has("libtorrent"):
        peers += ["libtorrent", "super-seeding"]
    if smoke.has("shardcast") and shutil.which("wget"):
        peers.append("shardcast")
    return ["--nodes=2", "--mebibytes=2", "--runs=1", "--peers", *peers]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for flag, default in {"nodes": 4, "megabits": 100, "mebibytes": 256, "runs": 3}.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    parser.add_argument("--peers", nargs="*", default=["libtorrent"])
    options = parser.parse_args(smoke_arguments() if smoke.IS_ON else None)
    medians = {}
    size = options.mebibytes << 20
    floor = 8 * size / options.megabits / 1e6
    print(f"one copy through one uplink: {floor:.1f} s")
    for name in ["ours", *options.peers]:
        runs = [measure(name, options.nodes, options.megabits, size) for _ in range(options.runs)]
        medians[name], sent, cpu = map(median, zip(*runs, strict=True))
        each = ", ".join(f"{run[0] / floor:.2f}" for run in runs)
        print(
            f"{name:<14}{medians[name]:6.1f} s  {medians[name] / floor:.2f} x one copy ({each})  "
            f"{medians[name] / medians['ours']:.2f} x ours  the origin sent {sent:.2f} copies  "
            f"{cpu:.1f} CPU s/GB",
            flush=True,
        )


if __name__ == "__main__":
    main()
