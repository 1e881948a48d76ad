"""Run the demo, and fetch two pairs of consecutive checkpoints from its swarm into DIR/step_N.

.venv/bin/python benchmarks/demo_checkpoints.py DIR
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import smoke

STEPS = smoke.pick((5, 6, 10, 11), (1, 2))


def fetch(ready: dict, step: int, out: Path, home: Path) -> None:
    command = [sys.executable, "-m", "node", "fetch", ready["run"], f"--step={step}"]
    command += [f"--ticket={ready['ticket']}", f"--bootstrap={ready['address']}"]
    subprocess.run([*command, f"--out={out}", f"--home={home}"], check=True)


def main(target: Path, scratch: Path) -> None:
    scenario = smoke.scenario("demo", steps=100, speed=20)
    demo = [sys.executable, "-m", "sim", "run", scenario, "--json", f"--dir={scratch}"]
    with subprocess.Popen(demo, stdout=subprocess.PIPE) as simulator:
        try:
            ready = json.loads(simulator.stdout.readline())
            for step in STEPS:
                fetch(ready, step, target / f"step_{step}", scratch / "fetch")
        finally:
            simulator.terminate()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(smoke.folder() if smoke.IS_ON else Path(sys.argv[1]), Path(folder))
