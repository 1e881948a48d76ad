"""Memory, file descriptors and disk of each daemon over a long run, and a relay at rest.

    .venv/bin/python benchmarks/soak.py [MINUTES]

The run trains for 15 s of every minute and is paused for the rest, when each daemon is measured
with its children. The first quarter is the warm-up; the table compares the second with the last.
"""

import subprocess
import sys
import time
from contextlib import suppress
from statistics import fmean

import psutil
import smoke
from loopback import LoopbackRun, open_run

MINUTE = smoke.pick(60, 2)
TRAINING_SECONDS = smoke.pick(15, 1)
UNITS = ("MB of RSS", "descriptors", "MB of disk")


def weigh(run: LoopbackRun, name: str) -> tuple[float, ...]:
    family = [run.daemons[name], *run.daemons[name].children(recursive=True)]
    disk = subprocess.run(["du", "-sb", run.folder / name], capture_output=True, text=True).stdout
    memory = descriptors = 0
    for each in family:
        with suppress(psutil.NoSuchProcess):
            memory += each.memory_info().rss
            descriptors += each.num_fds()
    return memory / 1e6, descriptors, int(disk.split()[0]) / 1e6


def means(samples: list[tuple[float, ...]]) -> list[float]:
    return [fmean(column) for column in zip(*samples, strict=True)]


def main(minutes: int) -> None:
    with open_run() as (run, _):
        run.start("relay", "node", "--role", "relay")
        run.start("worker", "node", "--role", "auto")
        samples = {name: [] for name in run.daemons}
        for _ in range(minutes):
            end = time.monotonic() + MINUTE
            run.command("trainer", "resume", "--home", "trainer")
            time.sleep(TRAINING_SECONDS)
            run.command("trainer", "pause", "--home", "trainer")
            time.sleep(max(0, end - time.monotonic()))
            for name, each in samples.items():
                each.append(weigh(run, name))
        steps = (run.folder / "trainer.out").read_text().count('"event": "step"')
        print(f"{steps} steps in {minutes} minutes")
        quarter = minutes // 4
        for name, each in samples.items():
            early = means(each[quarter : 2 * quarter])
            late = means(each[-quarter:])
            print(
                f"{name:<10}",
                *(f"{a:.1f} -> {b:.1f} {u};" for a, b, u in zip(early, late, UNITS, strict=True)),
            )
        # By then the process that rebuilds checkpoints has ended.
        time.sleep(smoke.pick(40, 0))
        print(f"the relay at rest: {weigh(run, 'relay')[0]:.0f} MB")
        for arguments in (("--help",), ("status", "--home", "relay")):
            start = time.monotonic()
            run.command("node", *arguments)
            print(f"intellect-node {arguments[0]}: {time.monotonic() - start:.2f} s")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else smoke.pick(20, 4))
