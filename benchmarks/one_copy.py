"""The memory of a LoRA run with `--local 1`, over all its processes.

    .venv/bin/python benchmarks/one_copy.py growth     # for each further byte of the base
    .venv/bin/python benchmarks/one_copy.py beside-trl # on SmolLM2-360M, beside TRL with PEFT

A peak is the largest sum of the processes' proportional set sizes, looked at every 0.1 s from the
start to the end. Each run takes two steps of rank 8, with activation checkpointing and no KL term.
Ours also calibrates, evaluates, and writes the merged model.

`growth` has random models with the widths of SmolLM2-360M and 8 and 32 layers, and answers of 8
tokens. `beside-trl` has 2 groups of 8 answers of up to 128 tokens, in fp32 on both sides.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import smoke
import tomli_w

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL = smoke.pick("HuggingFaceTB/SmolLM2-360M-Instruct", SMALL)
RANK, GROUPS, SAMPLES, STEPS = 8, 2, 8, 2
QUESTIONS = [
    f"A shop sells {n} pens a day. Explain how many it sells in a year." for n in range(40)
]
REWARD = "def length(completions, **_):\n    return [len(str(each)) % 7 for each in completions]\n"


def peak_of(command: list[str], folder: Path) -> int:
    peak = 0
    with (
        (folder / "log").open("w") as log,
        psutil.Popen(command, cwd=folder, stdout=log, stderr=log) as process,
    ):
        while process.poll() is None:
            with suppress(psutil.Error):
                family = (process, *process.children(recursive=True))
                peak = max(peak, sum(each.memory_full_info().pss for each in family))
            time.sleep(0.1)
    if process.returncode:
        sys.exit((folder / "log").read_text())
    return peak


def ours(model: str, tokens: int, **settings: str) -> int:
    run = {"model": model, "steps": STEPS, "lora": {"rank": RANK}, **settings}
    run["tasks"] = {"source": "tasks.jsonl", "held_out": 4, "reward": "length"}
    run["sampling"] = {"group_size": SAMPLES, "max_tokens": tokens}
    run["training"] = {"groups_per_step": GROUPS, "kl_coefficient": 0, "online_filter": False}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "run.toml").write_text(tomli_w.dumps(run))
        (folder / "reward.py").write_text(REWARD)
        (folder / "tasks.jsonl").write_text("\n".join(json.dumps({"prompt": q}) for q in QUESTIONS))
        options = ["--local=1", "--home=home", "--listen=/ip4/127.0.0.1/tcp/0"]
        start = [sys.executable, "-m", "trainer", "start", "run.toml", "--plugin=reward.py:length"]
        return peak_of([*start, *options], folder)


def train_with_trl(tokens: int) -> None:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    def length(completions, **_):
        return [len(str(each)) % 7 for each in completions]

    config = GRPOConfig(
        "trl",
        max_steps=STEPS,
        per_device_train_batch_size=SAMPLES,
        gradient_accumulation_steps=GROUPS,
        num_generations=SAMPLES,
        max_completion_length=tokens,
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        save_strategy="no",
        report_to=[],
    )
    rows = Dataset.from_list([{"prompt": [{"role": "user", "content": q}]} for q in QUESTIONS])
    lora = LoraConfig(r=RANK, target_modules="all-linear")
    GRPOTrainer(MODEL, length, config, rows, peft_config=lora).train()


def write_random_model(layers: int, folder: Path) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    config = AutoConfig.from_pretrained(MODEL, num_hidden_layers=layers)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)


def growth() -> None:
    import torch

    from node.model.loading import empty_model

    depths = smoke.pick((8, 32), (1, 2))
    ways = (
        {"precision": "fp32"},
        {"precision": "bf16"},
        {"precision": "bf16", "quantization": "int4"},
    )
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, str(layers)) for layers in depths]
        for layers, folder in zip(depths, folders, strict=True):
            write_random_model(layers, folder)
        for settings in smoke.pick(ways, ways[-1:]):
            peaks, sizes = [], []
            for folder in folders:
                peaks.append(ours(str(folder), 8, **settings))
                in_int4 = "quantization" in settings
                outline = empty_model(folder, settings["precision"], torch.device("meta"), in_int4)
                sizes.append(sum(each.nbytes for each in outline.parameters()))
            print(
                f"{' '.join(settings.values())}: bases of {sizes[0] / 1e9:.2f} and "
                f"{sizes[1] / 1e9:.2f} GB peak at {peaks[0] / 1e9:.2f} and {peaks[1] / 1e9:.2f}, "
                f"or {(peaks[1] - peaks[0]) / (sizes[1] - sizes[0]):.2f} for each further byte",
                flush=True,
            )


def beside_trl(tokens: int) -> None:
    own = ours(MODEL, tokens, precision="fp32")
    print(f"Ours: {own / 1e9:.2f} GB", flush=True)
    if smoke.has("trl"):
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, str(Path(__file__).absolute()), "trl", f"--tokens={tokens}"]
            theirs = peak_of(command, Path(folder))
        print(f"TRL with PEFT: {theirs / 1e9:.2f} GB. Ours is {own / theirs:.2f} times that.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("part", nargs="?", choices=("growth", "beside-trl", "trl"))
    parser.add_argument("--tokens", type=int, default=smoke.pick(128, 4))
    arguments = parser.parse_args()
    if arguments.part == "trl":
        return train_with_trl(arguments.tokens)
    if arguments.part != "beside-trl" and (arguments.part or not smoke.IS_ON):
        growth()
    if arguments.part != "growth":
        beside_trl(arguments.tokens)
    return None


if __name__ == "__main__":
    main()
