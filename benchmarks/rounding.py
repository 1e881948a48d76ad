"""Honest rounding on small random models, against the thresholds that `calibrate` gives them.

    .venv/bin/python benchmarks/rounding.py counts     # false alarms in 3,000 groups a profile
    .venv/bin/python benchmarks/rounding.py history    # and against their own key's history
    .venv/bin/python benchmarks/rounding.py lengths    # groups of 500 to 32,000 tokens
    .venv/bin/python benchmarks/rounding.py routing    # how often a mixture's experts change
    .venv/bin/python benchmarks/rounding.py key-biases

Each calibration has `calibrate`'s defaults, and the groups that test it have other prompts, seeds
and batches. A trainer's own thresholds are these or the built-in ones, whichever are wider.
"""

import argparse
import itertools
import math
import tempfile
from collections import Counter
from pathlib import Path
from statistics import median

import smoke
import torch
from msgspec.structs import asdict, replace
from transformers import AutoModelForCausalLM, logging

from node.proof.calibration import means_of, suggest, widest, worst_of
from node.proof.history import History
from node.proof.thresholds import CHECKS, PROFILES, judge, limit
from tests.support.honest import Worker, large_key_biases, surveyed, whole_model

DENSE = ("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3", "olmo2", "smollm3")
ARCHITECTURES = smoke.pick((*DENSE, "qwen3_5_text"), ("llama",))
# Samples in a group, and tokens in each.
SHAPES = ((4, 32), (4, 33), (8, 17), (2, 70))
LONG_SHAPES = smoke.pick(((4, 125), (8, 250), (16, 2000), (1, 8000)), ((2, 40),))


def calibration_sample(folder, precision):
    if smoke.IS_ON:
        return surveyed(folder, precision, groups=4, tokens=32)
    return surveyed(folder, precision)


def calibrated(folder, precision):
    return suggest(calibration_sample(folder, precision))


def groups_of_each_shape(total):
    return math.ceil(total / (len(ARCHITECTURES) * len(SHAPES)))


def tally(honest, thresholds):
    return Counter(judge(statistics, tokens, thresholds).judgement for statistics, tokens in honest)


def nearest(honest, thresholds, level):
    """The statistic that came closest to a limit, as a share of it."""
    share, name = max(
        (getattr(statistics, name) / limit(thresholds, level, name, tokens), name)
        for statistics, tokens in honest
        for name in CHECKS
    )
    return f"{share:.2f} of {level} ({name})"


def counts(root, precision, groups):
    each_shape = groups_of_each_shape(groups)
    totals = {"calibrate": Counter(), "trainer": Counter()}
    for architecture in ARCHITECTURES:
        folder = whole_model(architecture, root / architecture)
        own = calibrated(folder, precision)
        worker = Worker(folder, precision)
        honest = [
            f for shape in SHAPES for f in worker.statistics(worker.groups(each_shape, *shape))
        ]
        totals["calibrate"] += tally(honest, own)
        totals["trainer"] += tally(honest, widest(own, PROFILES[precision]))
        noise, gross = nearest(honest, own, "noise"), nearest(honest, own, "gross")
        print(f"  {architecture}: {dict(tally(honest, own))}, {noise}, {gross}", flush=True)
    for name, total in totals.items():
        print(f"{precision}, under the thresholds of {name}: {dict(total)}")


def history(root, precision, groups):
    """Each model's groups, of mixed shapes, as those of one key."""
    total = Counter()
    closest = 0.0
    each_shape = groups_of_each_shape(groups)
    for architecture in ARCHITECTURES:
        folder = whole_model(architecture, root / architecture)
        thresholds = widest(calibrated(folder, precision), PROFILES[precision])
        worker = Worker(folder, precision)
        own = History()
        for shape in SHAPES:
            for statistics, tokens in worker.statistics(worker.groups(each_shape, *shape)):
                closest = max(
                    closest, statistics.mean_mantissa / own.most_mantissa(tokens, thresholds)
                )
                objection = own.objection(statistics, tokens, thresholds)
                total["dropped" if objection else "accepted"] += 1
                if not objection:
                    own = own.after(statistics, tokens)
    print(f"{precision}: {dict(total)}, at most {closest:.2f} of a key's own limit", flush=True)


def lengths(root, precision, _):
    folder = whole_model("qwen2", root, large_key_biases)
    own = calibrated(folder, precision)
    worker = Worker(folder, precision)
    for size, tokens in LONG_SHAPES:
        honest = worker.statistics(worker.groups(1, size, tokens))
        (found,) = tally(honest, own)
        print(
            f"{precision}, {size} x {tokens}: {found},", nearest(honest, own, "noise"), flush=True
        )


def key_biases(root, precision, groups):
    """`calibrate`'s worst mean margin. A few flipped draws decide it, so five models are tried.

    Their heads are 64 wide and turn as slowly as Qwen2's. In the last case, every dimension of a
    key is so large that 16 bits hardly tell one token from another, in any engine.
    """

    def everywhere(weights):
        for name, bias in weights.items():
            if name.endswith("k_proj.bias"):
                bias.normal_(std=100)

    cases = {"none": None, "300": large_key_biases, "about 100 in every dimension": everywhere}
    for name, change in cases.items():
        folders = (
            whole_model("qwen2", root / f"{name}-{n}", change, seed=n, width=256, rope_theta=1e6)
            for n in range(smoke.pick(5, 1))
        )
        found = [
            worst_of(calibration_sample(each, precision).honest[:16]).mean_margin
            for each in folders
        ]
        each = " ".join(f"{margin:.2g}" for margin in found)
        print(f"{precision}, key biases of {name}: median {median(found):.2g} of {each}")


def routing(root, precision, groups):
    settings = {"num_hidden_layers": 4, "num_experts": 16, "num_experts_per_tok": 4}
    folder = whole_model("qwen3_moe", root, **settings)
    own = calibrated(folder, precision)
    worker = Worker(folder, precision)
    thresholds = widest(own, PROFILES[precision])
    assigned = worker.groups(groups // 10, 4, 64)
    honest = worker.statistics(assigned)
    planted = worker.statistics([worker.planted(*each) for each in assigned])
    as_dense = replace(PROFILES[precision], mixture=False)
    print(f"{precision}: {rerouted_share(worker, assigned):.3%} of tokens change an expert")
    print(f"  worst: {asdict(worst_of(honest))}\n  means: {asdict(means_of(honest))}")
    print(f"  honest, if judged as a dense model by the profile: {dict(tally(honest, as_dense))}")
    print(
        f"  honest: {dict(tally(honest, thresholds))}, planted: {dict(tally(planted, thresholds))}"
    )


@torch.inference_mode()
def rerouted_share(worker, assigned):
    """Between one pass over the samples and a pass for each token, both by transformers."""
    ours = worker.engine.model
    model = AutoModelForCausalLM.from_config(ours.config, attn_implementation="sdpa").to(ours.dtype)
    model.load_state_dict(ours.state_dict())
    tokens = torch.tensor([each.tokens for _, group in assigned for each in group.completions])

    def route(tokens, cache=None):
        output = model(tokens, past_key_values=cache, use_cache=True, output_router_logits=True)
        scores = torch.stack(output.router_logits, 1).view(
            *tokens.shape, len(output.router_logits), -1
        )
        chosen = scores.float().softmax(-1).topk(model.config.num_experts_per_tok).indices
        return chosen.sort().values, output.past_key_values

    cache = None
    steps = []
    for column in tokens.split(1, 1):
        chosen, cache = route(column, cache)
        steps.append(chosen)
    return float((torch.cat(steps, 1) != route(tokens)[0]).flatten(2).any(2).float().mean())


PARTS = {
    "counts": counts,
    "history": history,
    "lengths": lengths,
    "routing": routing,
    "key-biases": key_biases,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--precisions", nargs="+", choices=PROFILES, default=[*PROFILES])
    parser.add_argument("--groups", type=int, default=3000, help="A tenth of it for routing.")
    tiny = ["counts", "--precisions=fp16", "--groups=10"]
    arguments = parser.parse_args(tiny if smoke.IS_ON else None)
    parts = smoke.pick([arguments.part], list(PARTS))
    logging.disable_progress_bar()
    for part, precision in itertools.product(parts, arguments.precisions):
        with tempfile.TemporaryDirectory() as folder:
            PARTS[part](Path(folder), precision, arguments.groups)


if __name__ == "__main__":
    main()
