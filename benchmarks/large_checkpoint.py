"""Memory and time to publish and fetch a checkpoint and its delta, at 0.5 and 5 GB. Needs root.

    .venv/bin/python benchmarks/large_checkpoint.py

The checkpoint is one file of Gaussian bf16 weights, of which 2% change. Memory is the peak of
each process's anonymous pages, sampled every 20 ms. Time runs from marking a step stable until
its fetch has exited, added over both steps. For the delta, the time until it is published counts
as encoding, and the rest as rebuilding.
"""

import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import smoke
from lab import open_lab, read, safetensors_header, wait_for

from node.runtime.files import hash_file
from node.transfer.codecs.shard import apply_patch, make_patch

BLOCK = smoke.pick(12_500_000, 500_000)


def write_step(folder: Path, size: int, step: int) -> Path:
    folder.mkdir()
    rng = np.random.default_rng(0)
    block = ((rng.standard_normal(BLOCK, np.float32) * 0.02).view("<u4") >> 16).astype("<u2")
    block += (rng.random(BLOCK) < 0.02 * step).astype("<u2")
    with (folder / "model.safetensors").open("wb") as file:
        file.write(safetensors_header("weight", "BF16", size // 2, size))
        for number in range(size // block.nbytes):
            file.write(block ^ np.uint16(number & 0x7F | number >> 7 << 15))  # No two alike.
    return folder / "model.safetensors"


def anonymous(process: subprocess.Popen) -> int:
    with suppress(OSError, IndexError):
        return 1024 * int(
            Path(f"/proc/{process.pid}/status").read_text().split("RssAnon:")[1].split()[0]
        )
    return 0


def measure(size: int) -> float:
    seconds = []
    peaks = {"publish": 0, "fetch": 0}
    with open_lab(2) as lab, ThreadPoolExecutor() as threads:
        source = lab.folder / "source"
        source.mkdir()
        publisher, fetch = lab.publish(source)

        def time_of_publishing() -> float:
            read(publisher)
            return time.monotonic()

        for step in (0, 1):
            file = write_step(source / f"step_{step}", size, step)
            expected = hash_file(file)
            fetcher = fetch(2, step)
            wait_for(lambda: "waiting for step" in lab.log(2))
            subprocess.run(["sync"], check=True)
            start = time.monotonic()
            (file.parent / "stable").touch()
            published = threads.submit(time_of_publishing)
            while fetcher.poll() is None:
                for name, process in (("publish", publisher), ("fetch", fetcher)):
                    peaks[name] = max(peaks[name], anonymous(process))
                time.sleep(0.02)
            seconds.append(time.monotonic() - start)
            assert hash_file(Path(read(fetcher)["out"]) / file.name) == expected
            shutil.rmtree(file.parent)
    memory = ", ".join(f"{name} {peak / 1e6:.0f} MB" for name, peak in peaks.items())
    print(f"{size / 1e9:.1f} GB: whole {seconds[0]:.1f} s, delta {seconds[1]:.1f} s; {memory}")
    encoding = published.result() - start
    rates = (size / 1e6 / each for each in (encoding, seconds[1] - encoding))
    print("the delta is encoded at {:.0f} MB/s of checkpoint, and rebuilt at {:.0f}".format(*rates))
    return sum(seconds)


if __name__ == "__main__":
    # Compiling the kernels happens once for each installation, and would flatter the ratio.
    codec, patch = make_patch(bytes(4096), b"1" + bytes(4095), "BF16")
    apply_patch(codec, patch, bytes(4096), 4096, "BF16")
    small = measure(smoke.pick(500_000_000, 1_000_000))
    large = measure(smoke.pick(5_000_000_000, 10_000_000))
    print(f"ratio {large / small:.1f}")
