"""Honest groups of both engines on a 4-bit base with an adapter, as a validator judges them.

    TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES= .venv-vllm/bin/python benchmarks/two_engines.py

`make test-vllm` makes that environment. The model is a small random Qwen2, with an adapter of rank
4. Each engine makes 750 groups in fp16 and 750 in bf16, of 2 samples of 2 to 33 tokens. They are
judged by the thresholds that a trainer would set. With a `--rule`, the run samples by that, and 50
more groups of 8 samples of 33 tokens are made by a worker that ignores it.
"""

import argparse
import shutil
import tempfile
from collections import Counter
from contextlib import ExitStack
from itertools import product
from pathlib import Path

import smoke

from node.engines.vllm.engine import VllmEngine
from node.proof.calibration import widest
from node.proof.checks import check_form
from node.proof.thresholds import PROFILES, judge
from node.protocol.run import CandidateRule, Precision, Sampling
from node.protocol.thresholds import Thresholds
from node.runtime.child import Child
from tests.support.devices import as_letters
from tests.support.honest import Worker, calibrated, whole_model
from tests.support.lora import Adapted
from trainer.model.adapter_files import write_stand_in

LENGTHS = (2, 5, 33)
RULES: dict[str, dict] = {
    "none": {},
    "top-k": {"candidate_rule": CandidateRule(top_k=20)},
    "top-p": {"candidate_rule": CandidateRule(top_p=0.9)},
    "min-p": {"candidate_rule": CandidateRule(min_p=0.1)},
    "stop": {"stop_strings": ("ab", "cde")},
}


def judged(worker: Worker, made: list, tokens: int, rules: dict, thresholds: Thresholds) -> Counter:
    sampling = Sampling(2, tokens, 1.0, **rules)
    statistics = worker.statistics(made, sampling.candidates)
    return Counter(
        (check_form(work, group, sampling, as_letters) or judge(found, size, thresholds)).judgement
        for (work, group), (found, size) in zip(made, statistics, strict=True)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--groups", type=int, default=smoke.pick(750, 3))
    parser.add_argument("--rule", nargs="+", choices=RULES, default=smoke.pick(["none"], ["top-p"]))
    options = parser.parse_args()
    count = options.groups // len(LENGTHS)
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        source = whole_model("qwen2", root / "source", width=128, initializer_range=0.05)
        run = Adapted(source, root / "run", in_int4=True)
        shutil.copy(source / "tokenizer.json", root / "run" / "int4")
        write_stand_in(run.lora_spec, root / "stand-in")
        policy = run.policy(1)
        engines = ("torch", "vllm") if smoke.has("vllm") else ("torch",)
        precisions: list[Precision] = ["fp16", "bf16"]
        for precision, engine in product(smoke.pick(precisions, precisions[1:]), engines):
            worker = Worker(policy, precision, engines.index(engine))
            with ExitStack() as stack:
                if engine == "vllm":
                    child = stack.enter_context(Child(VllmEngine, policy, precision, 128))
                    worker.engine.generate = child.remote.generate
                for name in options.rule:
                    rules = RULES[name]
                    measured = calibrated(root / "stand-in", precision, rules.get("candidate_rule"))
                    thresholds = widest(PROFILES[precision], measured)
                    found = Counter[str]()
                    for n in LENGTHS:
                        found += judged(
                            worker, worker.groups(count, 2, n, **rules), n, rules, thresholds
                        )
                    print(f"{name}, {engine} in {precision}: {dict(found)}", flush=True)
                    if rules and engine == "torch":
                        forged = worker.groups(smoke.pick(50, 1), 8, 33)
                        print(f"  ignored: {dict(judged(worker, forged, 33, rules, thresholds))}")


if __name__ == "__main__":
    main()
