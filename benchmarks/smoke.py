"""Runs a benchmark at a tiny size, which shows that it works and measures nothing.

    .venv/bin/python benchmarks/smoke.py benchmarks/step_time.py

The benchmark gets no arguments. It imports this module, and chooses its sizes with `pick` and
`IS_ON`. Nothing is downloaded: under the default model's name, its Hugging Face cache has a small
random one. The exit status is the benchmark's, or `SKIPPED` if this machine cannot run it.
"""

import argparse
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from importlib.util import find_spec
from pathlib import Path
from typing import TypeVar

import tomli_w

_VARIABLE = "INTELLECT_SMOKE_FOLDER"
_ROOT = Path(__file__).absolute().parents[1]
_SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_CHAT_TEMPLATE = (
    "{% for each in messages %}<|im_start|>{{ each.role }}\n{{ each.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_WIDTH = 32
_LAYERS = 4

IS_ON = _VARIABLE in os.environ
SKIPPED = 77
#: Of the small model.
VOCABULARY = 4096

T = TypeVar("T")


def pick(real: T, tiny: T) -> T:
    return tiny if IS_ON else real


def folder() -> Path:
    """A folder that lasts as long as the smoke run."""
    return Path(os.environ[_VARIABLE])


def has(package: str) -> bool:
    """Whether a peer is to be measured. A smoke run leaves out one that is not installed."""
    if IS_ON and not find_spec(package):
        print(f"{package} is not installed, so it is left out", file=sys.stderr)
        return False
    return True


def skip(reason: str) -> None:
    print(reason, file=sys.stderr)
    sys.exit(SKIPPED)


def need_namespaces(*programs: str) -> None:
    """Skips a smoke run that cannot make network namespaces, or lacks one of these programs."""
    if not IS_ON:
        return
    for program in ("unshare", "ip", *programs):
        if not shutil.which(program):
            skip(f"it needs the program {program}")
    if os.geteuid() or subprocess.run(["unshare", "--net", "true"]).returncode:
        skip("it needs root, and a machine that allows network namespaces")


def gsm8k() -> str:
    """The path of a few made-up tasks in GSM8K's layout."""
    rows = [{"question": f"What is {n} + 1?", "answer": f"Add.\n#### {n + 1}"} for n in range(16)]
    path = folder() / "gsm8k.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)))
    return str(path)


def scenario(name: str, steps: int, held_out: int = 0, speed: int | None = None) -> str:
    """A built-in scenario's name, or in a smoke run the path of a small copy with one worker.

    The worker makes at most `speed` tokens a second.
    """
    if not IS_ON:
        return name
    run = tomllib.loads((_ROOT / "sim" / "scenarios" / f"{name}.toml").read_text())["run"]
    run.pop("pool", None)
    run["steps"] = steps
    run["tasks"]["held_out"] = held_out
    run["sampling"]["group_size"] = 4
    run["training"] |= {"groups_per_step": 2, "online_filter": False}
    worker = {"name": "worker", "tokens_per_second": speed} if speed else {"name": "worker"}
    path = folder() / f"{name}.toml"
    path.write_text(tomli_w.dumps({"nodes": [worker], "run": run}))
    return str(path)


def _write_tokenizer(model: Path) -> None:
    """It has a token for each byte. Pairs of bytes fill the vocabulary, and are only decoded."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    pairs = map("".join, itertools.product(alphabet, repeat=2))
    tokens = [*_SPECIAL_TOKENS, *alphabet, *pairs][:VOCABULARY]
    tokenizer = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL_TOKENS)
    tokenizer.save(str(model / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|im_end|>",
        "pad_token": "<|im_end|>",
        "chat_template": _CHAT_TEMPLATE,
    }
    (model / "tokenizer_config.json").write_text(json.dumps(settings))


def _write_weights(model: Path) -> None:
    """Those of a Llama. They are made with numpy, since torch takes seconds to import."""
    import numpy as np
    from safetensors.numpy import save_file

    rng = np.random.default_rng(0)

    def matrix(rows: int) -> np.ndarray:
        return 0.2 * rng.standard_normal((rows, _WIDTH), np.float32)

    ones = np.ones(_WIDTH, np.float32)
    weights = {"model.embed_tokens.weight": matrix(VOCABULARY), "model.norm.weight": ones}
    projections = [f"self_attn.{each}" for each in "qkvo"] + ["mlp.gate", "mlp.up", "mlp.down"]
    for layer in range(_LAYERS):
        for name in projections:
            weights[f"model.layers.{layer}.{name}_proj.weight"] = matrix(_WIDTH)
        for name in ("input", "post_attention"):
            weights[f"model.layers.{layer}.{name}_layernorm.weight"] = ones
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "hidden_size": _WIDTH,
        "intermediate_size": _WIDTH,
        "num_hidden_layers": _LAYERS,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
        "eos_token_id": _SPECIAL_TOKENS.index("<|im_end|>"),
    }
    (model / "config.json").write_text(json.dumps(config))


def _fill_cache(cache: Path) -> None:
    from trainer.cli.template import DEFAULT_MODEL

    revision = "0" * 40
    repository = cache / f"models--{DEFAULT_MODEL.replace('/', '--')}"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(revision)
    model = repository / "snapshots" / revision
    model.mkdir(parents=True)
    _write_tokenizer(model)
    _write_weights(model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("benchmark", type=Path)
    benchmark = parser.parse_args().benchmark
    with tempfile.TemporaryDirectory() as scratch:
        cache = Path(scratch, "hub")
        _fill_cache(cache)
        paths = (str(_ROOT), os.environ.get("PYTHONPATH"))
        environment = os.environ | {
            _VARIABLE: scratch,
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        }
        sys.exit(subprocess.run([sys.executable, benchmark], env=environment).returncode)


if __name__ == "__main__":
    main()
