"""Honest groups of both engines on a 4-bit base with an adapter, as a validator judges them.

    TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES= .venv-vllm/bin/python benchmarks/two_engines.py

`make test-vllm` makes that environment. The model is a small random Qwen2, with an adapter of rank
4. Each engine makes 750 groups in fp16 and 750 in bf16, of 2 samples of 2 to 33 tokens. They are
judged by the thresholds that a trainer would set.
"""

import argparse
import shutil
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import smoke

from node.engines.vllm.engine import VllmEngine
from node.proof.calibration import widest
from node.proof.thresholds import PROFILES, judge
from node.runtime.child import Child
from tests.support.honest import Worker, calibrated, whole_model
from tests.support.lora import Adapted
from trainer.model.adapter_files import write_stand_in

LENGTHS = (2, 5, 33)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--groups", type=int, default=smoke.pick(750, 3))
    count = parser.parse_args().groups // len(LENGTHS)
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        source = whole_model("qwen2", root / "source", width=128, initializer_range=0.05)
        run = Adapted(source, root / "run", in_int4=True)
        shutil.copy(source / "tokenizer.json", root / "run" / "int4")
        write_stand_in(run.lora_spec, root / "stand-in")
        policy = run.policy(1)
        for precision in smoke.pick(("fp16", "bf16"), ("bf16",)):
            thresholds = widest(PROFILES[precision], calibrated(root / "stand-in", precision))
            for seed, engine in enumerate(("torch", "vllm") if smoke.has("vllm") else ("torch",)):
                worker = Worker(policy, precision, seed)
                with ExitStack() as stack:
                    if engine == "vllm":
                        child = stack.enter_context(Child(VllmEngine, policy, precision, 128))
                        worker.engine.generate = child.remote.generate
                    made = [each for n in LENGTHS for each in worker.groups(count, 2, n)]
                found = Counter(
                    judge(s, n, thresholds).judgement for s, n in worker.statistics(made)
                )
                print(f"{engine} in {precision}: {dict(found)}", flush=True)


if __name__ == "__main__":
    main()
