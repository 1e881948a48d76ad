"""Honest rounding on small random models, against the thresholds that `calibrate` gives them.

    .venv/bin/python -m benchmarks.rounding counts     # false alarms in 3,000 groups a profile
    .venv/bin/python -m benchmarks.rounding history    # and against their own key's history
    .venv/bin/python -m benchmarks.rounding lengths    # groups of 500 to 32,000 tokens
    .venv/bin/python -m benchmarks.rounding routing    # how often a mixture's experts change
    .venv/bin/python -m benchmarks.rounding key-biases

Each calibration has `calibrate`'s defaults, and the groups that test it have other prompts, seeds
and batches. A trainer's own thresholds are these or the built-in ones, whichever are wider.
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path
from statistics import median

import torch
from msgspec.structs import asdict, replace
from transformers import AutoModelForCausalLM, logging

from node.proof.calibration import means_of, widest, worst_of
from node.proof.history import History
from node.proof.thresholds import CHECKS, PROFILES, judge, limit
from tests.support.honest import Worker, calibrated, large_key_biases, surveyed, whole_model

DENSE = ("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3", "olmo2", "smollm3")
# Samples in a group, and tokens in each.
SHAPES = ((4, 32), (4, 33), (8, 17), (2, 70))
LONG_SHAPES = ((4, 125), (8, 250), (16, 2000), (1, 8000))


def tally(honest, thresholds):
    return Counter(judge(*each, thresholds).judgement for each in honest)


def nearest(honest, thresholds, level):
    """The figure that came closest to a limit, as a share of it."""
    share, name = max(
        (getattr(statistics, name) / limit(thresholds, level, name, tokens), name)
        for statistics, tokens in honest
        for name in CHECKS
    )
    return f"{share:.2f} of {level} ({name})"


def counts(root, precision, groups):
    architectures = (*DENSE, "qwen3_5_text")
    each_shape = -(-groups // (len(architectures) * len(SHAPES)))
    totals = {"calibrate": Counter(), "trainer": Counter()}
    for architecture in architectures:
        folder = whole_model(architecture, root / architecture)
        own, worker = calibrated(folder, precision), Worker(folder, precision)
        honest = [
            f for shape in SHAPES for f in worker.statistics(worker.groups(each_shape, *shape))
        ]
        totals["calibrate"] += tally(honest, own)
        totals["trainer"] += tally(honest, widest(own, PROFILES[precision]))
        print(
            f"  {architecture}: {dict(tally(honest, own))},", nearest(honest, own, "noise"), end=""
        )
        print(",", nearest(honest, own, "gross"), flush=True)
    for name, total in totals.items():
        print(f"{precision}, under the thresholds of {name}: {dict(total)}")


def history(root, precision, groups):
    """Each model's groups, of mixed shapes, as those of one key."""
    architectures, total, nearest = (*DENSE, "qwen3_5_text"), Counter(), 0.0
    each_shape = -(-groups // (len(architectures) * len(SHAPES)))
    for architecture in architectures:
        folder = whole_model(architecture, root / architecture)
        thresholds = widest(calibrated(folder, precision), PROFILES[precision])
        worker, own = Worker(folder, precision), History()
        for shape in SHAPES:
            for statistics, tokens in worker.statistics(worker.groups(each_shape, *shape)):
                nearest = max(
                    nearest, statistics.mean_mantissa / own.most_mantissa(tokens, thresholds)
                )
                objection = own.objection(statistics, tokens, thresholds)
                total["dropped" if objection else "accepted"] += 1
                own = own if objection else own.after(statistics, tokens)
    print(f"{precision}: {dict(total)}, at most {nearest:.2f} of a key's own limit", flush=True)


def lengths(root, precision, _):
    folder = whole_model("qwen2", root, large_key_biases)
    own, worker = calibrated(folder, precision), Worker(folder, precision)
    for size, tokens in LONG_SHAPES:
        honest = worker.statistics(worker.groups(1, size, tokens))
        found = judge(*honest[0], own).judgement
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
            for n in range(5)
        )
        found = [worst_of(surveyed(each, precision).honest[:16]).mean_margin for each in folders]
        each = " ".join(f"{margin:.2g}" for margin in found)
        print(f"{precision}, key biases of {name}: median {median(found):.2g} of {each}")


def routing(root, precision, groups):
    settings = {"num_hidden_layers": 4, "num_experts": 16, "num_experts_per_tok": 4}
    folder = whole_model("qwen3_moe", root, **settings)
    own, worker = calibrated(folder, precision), Worker(folder, precision)
    thresholds, assigned = widest(own, PROFILES[precision]), worker.groups(groups // 10, 4, 64)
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

    cache, steps = None, []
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
    arguments = parser.parse_args()
    logging.disable_progress_bar()
    for precision in arguments.precisions:
        with tempfile.TemporaryDirectory() as folder:
            PARTS[arguments.part](Path(folder), precision, arguments.groups)


if __name__ == "__main__":
    main()
