"""What a late joiner of the demo downloads, when it has the base model.

    .venv/bin/python benchmarks/late_joiner.py

Three fetches wait for the last step. One finds the model in Hugging Face's cache, one is given a
copy with 1,000 bytes changed, and one has no copy. A relay joins two steps before the end, and
keeps every delta that a worker could still need.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from urllib.request import urlopen

import smoke
from huggingface_hub import hf_hub_download

from node.runtime.files import hash_file
from sim.scenarios.loading import load_scenario


def damaged_copy(model: str, folder: Path) -> Path:
    folder.mkdir()
    shutil.copyfile(hf_hub_download(model, "model.safetensors"), folder / "model.safetensors")
    with (folder / "model.safetensors").open("r+b") as file:
        file.seek(smoke.pick(100_000_000, 100_000))
        file.write(bytes(1000))
    return folder


def received_by(monitor: str) -> float:
    with urlopen(f"{monitor}/metrics") as page:
        found = re.search(rb"\nintellect_received_bytes (\S+)", page.read())
    assert found, "the node does not say how much it has received"
    return float(found[1])


def main(scratch: Path) -> None:
    def start(package: str, *arguments: object, **variables: str) -> subprocess.Popen:
        line = [sys.executable, "-m", package, *map(str, arguments), "--json"]
        return subprocess.Popen(line, stdout=subprocess.PIPE, env=os.environ | variables)

    def join(name: str, *arguments: object, **variables: str) -> subprocess.Popen:
        places = ("--home", scratch / name, "--bootstrap", ready["address"])
        ticket = f"--ticket={ready['ticket']}"
        return start("node", *arguments, *places, ticket, **variables)

    def fetch(name: str, *options: object, **variables: str) -> subprocess.Popen:
        wanted = (ready["run"], "--step", run.steps, "--out", scratch / f"{name}-out")
        return join(name, "fetch", *wanted, *options, **variables)

    scenario = smoke.scenario("demo", steps=7, speed=20)
    run = load_scenario(scenario).config
    copy = damaged_copy(run.model, scratch / "copy")
    demo = start("sim", "run", scenario, "--dir", scratch / "demo")
    ready = json.loads(demo.stdout.readline())
    fetches = {
        "cached": fetch("cached"),
        "damaged": fetch("damaged", "--base-model", copy),
        "without": fetch("without", HF_HUB_CACHE=str(scratch / "empty")),
    }
    # Two small steps would be over before a relay has started.
    joins_at = smoke.pick(run.steps - 2, 1)
    next(line for line in demo.stdout if json.loads(line).get("step") == joins_at)
    relay = join("relay", "start", "--role", "relay", "--run", ready["run"])
    try:
        monitor = json.loads(relay.stdout.readline())["monitor"]
        demo.communicate()
        received = received_by(monitor)
    finally:
        relay.terminate()  # It would wait for the owner's next run.
        relay.wait()
    for name, process in fetches.items():
        result = json.loads(process.communicate()[0])
        print(
            f"{name}: {result['received'] / 1e6:.1f} MB, {result['received'] / result['size']:.1%}"
        )
    print(f"relay: {received / 1e6:.1f} MB, {received / result['size']:.1%}")
    hashes = {hash_file(scratch / f"{name}-out" / "model.safetensors") for name in fetches}
    assert len(hashes) == 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
