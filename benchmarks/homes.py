"""A checkpoint of random bytes to homes behind NAT, each with a limited uplink. Needs root.

    PYTHONPATH=. .venv/bin/python benchmarks/homes.py [--nat symmetric] [--owner-at-home]

The publisher's uplink has the same limit. The clock starts when the publisher has hashed the file
and every `fetch` is waiting, and stops when the last one has its folder.
"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median

import smoke

from tests.support.commands import Commands
from tests.support.homes import Homes, noise
from tests.support.nat import open_internet
from tests.support.waiting import wait_for


def measure(options: argparse.Namespace, commands: Commands) -> tuple[float, float, float]:
    size = options.mebibytes << 20
    files = noise(size)
    names = [f"h{n}" for n in range(options.homes)]
    with open_internet() as internet:
        add_owner = internet.add_home if options.owner_at_home else internet.add_host
        add_owner("owner", 2, megabits=options.megabits)
        for number, name in enumerate(names, 3):
            internet.add_home(name, number, options.nat, megabits=options.megabits)
        homes = Homes(commands, internet)
        homes.publish("owner")
        for name in names:
            homes.fetch(name)
        homes.until_logged(names, "waiting for step 0")
        homes.add(0, files)
        started = time.monotonic()
        wait_for(lambda: all((commands.folder / f"{name}-out").exists() for name in names), 900)
        seconds = time.monotonic() - started
        assert all(homes.fetched(name) == files for name in names)
        sent = internet.sent("owner-router" if options.owner_at_home else "owner")
        one_copy = 8 * size / options.megabits / 1e6
        return seconds / one_copy, sent / size, internet.sent("public", "net") / 1e6


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for flag, default in {"homes": 4, "megabits": 20, "mebibytes": 64, "runs": 3}.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    parser.add_argument("--nat", default="preserving")
    parser.add_argument("--owner-at-home", action="store_true")
    tiny = ["--homes=2", "--mebibytes=1", "--runs=1"]
    options = parser.parse_args(tiny if smoke.IS_ON else None)
    smoke.need_namespaces("nft", "sysctl", "tc")
    results = []
    line = "{:.2f} x one copy; the publisher sent {:.2f} copies, and the bootstrap {:.2f} MB"
    for _ in range(options.runs):
        with tempfile.TemporaryDirectory() as folder:
            commands = Commands(Path(folder))
            try:
                results.append(measure(options, commands))
            finally:
                commands.stop()
        print(line.format(*results[-1]), flush=True)
    print("medians:", line.format(*map(median, zip(*results, strict=True))))
