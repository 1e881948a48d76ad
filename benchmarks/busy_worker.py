"""The share of a worker's time in which its engine generates, across changes of policy.

    .venv/bin/python benchmarks/busy_worker.py TRAIN.jsonl

TRAIN.jsonl is GSM8K's training file. A real trainer and one real worker train SmolLM2-135M on it.
Most groups have no signal, so the worker nearly always has open slots. Only the time inside the
engine's `advance` counts as generating, from the end of the worker's self-test to its last group.
Nothing is taken off for the moments in which it had no slots.
"""

import argparse
import json
import sys
import time
from pathlib import Path

import smoke
from loopback import open_run

from node.cli.app import main as node_main
from node.compute.launch import start_compute
from trainer.cli.template import DEFAULT_MODEL

CONFIG = """
model = "{model}"
precision = "fp32"
steps = {steps}
tasks = {{ source = {tasks}, held_out = 0 }}
sampling = {{ group_size = 8, max_tokens = {tokens} }}
training = {{ groups_per_step = 2, async_level = 1, learning_rate = 1e-6 }}
"""
TIMES = "times.jsonl"


def start_timed(*arguments):
    """Runs in the worker's compute process, and notes when each of these methods is at work."""
    from node.compute.checker import Checker
    from node.engines.torch.engine import TorchEngine

    def timed(method):
        def run(*arguments):
            began = time.monotonic()
            result = method(*arguments)
            print(json.dumps([method.__name__, began, time.monotonic()]), file=file, flush=True)
            return result

        return run

    file = Path(TIMES).open("a")  # noqa: SIM115 (it stays open for the life of the process)
    TorchEngine.advance = timed(TorchEngine.advance)
    TorchEngine.load = timed(TorchEngine.load)
    Checker.validate = timed(Checker.validate)
    return start_compute(*arguments)


def report(times: list[tuple[str, float, float]]) -> None:
    first = max((ended for name, _, ended in times if name == "validate"), default=times[0][1])
    last = max(ended for name, _, ended in times if name == "advance")
    spans = {"advance": [], "load": []}
    for name, began, ended in times:
        if first <= began < last:
            spans[name].append(ended - began)
    whole = last - first
    generating = sum(spans["advance"])
    loading = sum(spans["load"])
    print(
        f"In {whole:.0f} s with {len(spans['load'])} changes of policy, it generated for "
        f"{generating / whole:.1%} of the time, and loaded weights for {loading / whole:.1%}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("tasks", type=Path)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=256)
    given = parser.parse_args(["tiny", "--steps=3", "--tokens=1"] if smoke.IS_ON else None)
    # A random model has signal only on the tiny tasks.
    config = CONFIG.format(
        model=smoke.pick(DEFAULT_MODEL, "tiny"),
        tasks=json.dumps(str(smoke.pick(given.tasks.absolute(), given.tasks))),
        steps=given.steps,
        tokens=given.tokens,
    )
    with open_run(config) as (run, _):
        run.start("worker", "busy_worker", "--role", "inference")
        if run.daemons["trainer"].wait():
            sys.exit((run.folder / "trainer.log").read_text())
        report([*map(json.loads, (run.folder / TIMES).read_text().split("\n")[:-1])])


if __name__ == "__main__":
    if sys.argv[1:2] == ["start"]:
        import busy_worker  # A child cannot import `__main__`.

        node_main(busy_worker.start_timed)
    else:
        main()
