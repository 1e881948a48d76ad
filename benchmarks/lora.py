"""The scenario `lora` or `qlora` on three seeds, and the peak memory of the trainer's child.

    .venv/bin/python benchmarks/lora.py [qlora]

The peak is the most resident memory that Linux has recorded for that process, which trains, checks
and evaluates.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import smoke
from peft import AutoPeftModelForCausalLM


def simulate(folder: str, *arguments: object) -> tuple[dict, int]:
    """The report, and the learner's peak in bytes."""
    command = [sys.executable, "-m", "sim", "run", *map(str, arguments), "--dir", "."]
    peak = 0
    with subprocess.Popen(
        [*command, "--report", "r"], cwd=folder, stdout=subprocess.DEVNULL
    ) as sim:
        while sim.poll() is None:
            with suppress(psutil.Error, OSError, ValueError):
                (owner,) = [
                    p for p in psutil.Process(sim.pid).children() if "trainer" in p.cmdline()
                ]
                learner = min(owner.children(), key=lambda each: (each.create_time(), each.pid))
                status = Path(f"/proc/{learner.pid}/status").read_text()
                if found := re.search(r"VmHWM:\s*(\d+)", status):
                    peak = max(peak, 1024 * int(found[1]))
            time.sleep(0.5)
    return json.loads(Path(folder, "r").read_text()), peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("scenario", nargs="?", choices=("lora", "qlora"), default="lora")
    name = parser.parse_args().scenario
    for seed in range(smoke.pick(3, 1)):
        with tempfile.TemporaryDirectory() as folder:
            report, peak = simulate(
                folder, smoke.scenario(name, steps=2, held_out=4), "--seed", seed
            )
            AutoPeftModelForCausalLM.from_pretrained(report["final_adapter"])
        delta = max(step["delta_bytes"] for step in report["history"])
        print(
            f"seed {seed}: {report['eval_before']:.2f} -> {report['eval_after']:.2f} in "
            f"{report['seconds']:.0f} s, deltas of up to {delta / 1e6:.1f} MB, the child "
            f"{peak / 1e9:.2f} GB, slashed: "
            + ", ".join(node["behaviour"] for node in report["nodes"] if node["slashed"]),
            flush=True,
        )


if __name__ == "__main__":
    main()
