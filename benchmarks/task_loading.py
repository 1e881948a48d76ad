"""The paper's 285,000 tasks, from a file in its schema to pages, beside a bare tokeniser.

    .venv/bin/python benchmarks/task_loading.py

The tasks are made up: 259,000 math prompts of about 80 tokens, and 26,000 code prompts of about 300
with 4 kB of tests. The peer is `json.loads` on each line and the tokenizer on each prompt.
"""

import asyncio
import itertools
import json
import random
import resource
import tempfile
import time
import tracemalloc
from pathlib import Path

import smoke

from node.protocol.assignments import Assignments
from node.protocol.pool import Invite
from node.protocol.run import Recipe
from node.rewards.capabilities import Capabilities
from trainer.cli.template import DEFAULT_MODEL
from trainer.config_loading import config_from
from trainer.model.starting_model import StartingModel
from trainer.tasks.prepare import prepare_tasks
from trainer.tasks.sources import load_problems

WORDS = "let the number of each be such that find sum value if and triangle integer 17 x^2".split()  # noqa: SIM905
CASES = {"inputs": ["1 2 3 " * 60] * 10, "outputs": ["42"] * 10}


def write_tasks(path: Path) -> None:
    rng = random.Random(0)
    with path.open("w") as file:
        for number in range(smoke.pick(285_000, 570)):
            is_code = number % 285 < 26
            prompt = " ".join(rng.choices(WORDS, k=230 if is_code else 60))
            kind = "prime_rl_code" if is_code else "verifiable_math"
            info = {"test_cases": json.dumps(CASES)} if is_code else {"ground_truth": str(number)}
            row = {"prompt": prompt, "task_type": kind, "verification_info": json.dumps(info)}
            print(json.dumps(row), file=file)


async def held_by_a_node(recipe: Recipe, pages: Path) -> float:
    async def fetch(digest: str, _: int) -> bytes:
        return (pages / digest).read_bytes()

    tracemalloc.start()
    invite = Invite("0" * 64, "0" * 64, ("math", "code"), False)
    await Assignments("0" * 64, recipe, fetch).of(invite, 0, range(256))
    return tracemalloc.get_traced_memory()[1] / 1e6


def main(folder: Path) -> None:
    path = folder / "tasks.jsonl"
    write_tasks(path)
    source = {"source": str(path), "graded_by": "worker"}  # So that a node holds the answers too.
    table = {"model": DEFAULT_MODEL, "steps": 1, "tasks": source}
    config = config_from(table, path)
    capabilities = Capabilities(code=True)
    base = StartingModel(DEFAULT_MODEL)
    start = time.perf_counter()
    sets = [load_problems(config.tasks, 0, capabilities)]
    tasks = prepare_tasks(config, sets, base.chat(), base.context, capabilities, folder / "pages")
    ours = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(*tasks.summary(), sep="\n")

    start = time.perf_counter()
    with path.open() as file:
        while prompts := [json.loads(line)["prompt"] for line in itertools.islice(file, 256)]:
            base.tokenizer.backend_tokenizer.encode_batch_fast(prompts)
    bare = time.perf_counter() - start
    size = path.stat().st_size / 1e6
    print(f"{size:.0f} MB in {ours:.1f} s, {ours / bare:.2f} x the peer; RSS {peak / 1000:.0f} MB")
    recipe = Recipe(base.describe(folder / "about"), "fp32", tasks.sampling, tasks.sources, 1)
    held = asyncio.run(held_by_a_node(recipe, folder / "pages"))
    print(f"a node that works on 256 slots holds at most {held:.0f} MB of them")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
