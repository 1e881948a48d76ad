"""The step time that `intellect-sim plan` forecasts, beside that of the same swarm run for real.

    .venv/bin/python benchmarks/forecast.py

Both are called `unequal`: three workers of the tiny model, held to 1,600, 400 and 100 tokens a
second. The measured time is the mean over the steps after the first, as the forecast is.
"""

import json
import subprocess
import sys
import tempfile
from statistics import fmean

import smoke


def simulate(*arguments: str) -> dict:
    output = subprocess.check_output([sys.executable, "-m", "sim", *arguments, "--json"], text=True)
    return json.loads(output.splitlines()[-1])


if __name__ == "__main__":
    forecast = simulate("plan", "unequal")["seconds_per_step"]
    with tempfile.TemporaryDirectory() as folder:
        report = simulate("run", smoke.scenario("unequal", steps=3, speed=1600), "--dir", folder)
    measured = fmean(step["seconds"] for step in report["history"][1:])
    print(f"forecast {forecast:.2f} s, measured {measured:.2f} s: {forecast / measured - 1:+.0%}")
    print({node["name"]: node["trained_on"] for node in report["nodes"]})
