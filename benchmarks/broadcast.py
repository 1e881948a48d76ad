"""512 MiB of random bytes to every node, beside libtorrent and shardcast. Needs root.

    .venv/bin/python benchmarks/broadcast.py --nodes 4 --megabits 400
    .venv/bin/python benchmarks/broadcast.py --nodes 12 --megabits 100 --peers libtorrent

Every host's uplink is limited with tc tbf. The clock starts when the origin has hashed the file
and all downloaders are running, and stops when the last one holds a checked copy. Ours is
`intellect-node fetch`, whose copy is also synced to disk. shardcast's clients cannot serve each
other, so it has only the origin.
"""

import argparse
import filecmp
import os
import time
from pathlib import Path

from lab import Lab, open_lab, read, safetensors_header, wait_for

SIZE = 512 << 20
PEER = Path(__file__).with_name("broadcast_peers.py")


def ours(lab: Lab, hosts: range, file: Path) -> tuple[float, list[Path]]:
    publisher, fetch = lab.publish(file.parents[1])
    for host in hosts:
        fetch(host, 0)
    wait_for(lambda: all("waiting for step" in lab.log(host) for host in hosts))
    (file.parent / "stable").touch()
    read(publisher)
    start = time.monotonic()
    copies = [lab.folder / f"out-{host}" / file.name for host in hosts]
    wait_for(lambda: all(map(Path.exists, copies)))
    return time.monotonic() - start, copies


def theirs(name: str, lab: Lab, hosts: range, file: Path) -> tuple[float, list[Path]]:
    def start(host: int, role: str):
        others = [lab.address(other) for other in range(1, host)]
        folder = lab.folder / f"out-{host}"
        process = lab.python(host, PEER, name, role, file, folder, lab.address(host), *others)
        read(process)
        return process

    start(1, "origin")
    downloaders = [start(host, "downloader") for host in hosts]
    began = time.monotonic()
    for process in downloaders:
        print(file=process.stdin, flush=True)
    for process in downloaders:
        read(process)
    return time.monotonic() - began, [lab.folder / f"out-{host}" / file.name for host in hosts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--nodes", type=int, default=4)
    parser.add_argument("--megabits", type=int, default=400)
    parser.add_argument("--peers", nargs="*", default=["libtorrent", "shardcast"])
    arguments = parser.parse_args()
    hosts, floor = range(2, arguments.nodes + 2), SIZE * 8 / arguments.megabits / 1e6
    print(f"one copy through one uplink: {floor:.1f} s")
    times = {}
    for name in ["ours", *arguments.peers]:
        with open_lab(arguments.nodes + 1, arguments.megabits) as lab:
            file = lab.folder / "source" / "step_0" / "model.safetensors"
            file.parent.mkdir(parents=True)
            file.write_bytes(safetensors_header("noise", "U8", SIZE, SIZE) + os.urandom(SIZE))
            os.sync()
            run = ours(lab, hosts, file) if name == "ours" else theirs(name, lab, hosts, file)
            times[name], copies = run
            sent = lab.traffic(1)[1] / SIZE
            assert all(filecmp.cmp(file, copy, shallow=False) for copy in copies)
        print(
            f"{name:<11}{times[name]:6.1f} s  {times[name] / floor:.2f} x one copy  "
            f"{times[name] / times['ours']:.2f} x ours  the origin sent {sent:.2f} copies",
            flush=True,
        )


if __name__ == "__main__":
    main()
