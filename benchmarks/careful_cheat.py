"""What a cheat that stays within the thresholds can do, on SmolLM2-135M.

    .venv/bin/python benchmarks/careful_cheat.py fp16

A near tie is a draw whose runner-up lost by less than the worst margin that is allowed. The cheat
takes that token, draws the rest of the sample honestly, and keeps the best of N such re-rolls. The
reward stands for an answer that depends on all that led to it: it is 1 if the sum of the last
tokens divides by 4. The honest groups are judged too, which tests the built-in profile.
"""

import argparse
import random
from collections import Counter
from statistics import fmean

import smoke
import torch
from tokenizers import Tokenizer

from node.engines.interface import Request
from node.engines.replay import measure
from node.engines.torch.engine import TorchEngine
from node.model.download import find_model
from node.model.loading import build_model, logits_of
from node.model.prefill import Sample, prefill
from node.proof import sampling as draws
from node.proof.rollouts import Completion, Group
from node.proof.thresholds import PROFILES, judge, limit
from node.proof.toploc import build_proofs
from node.protocol.run import Sampling
from node.protocol.tasks import Assignment, Task
from trainer.cli.template import DEFAULT_MODEL

GROUP_SIZE = 4
ANSWER_TOKENS = 8
# The cheat keeps this share of each limit free, since the validator rounds differently.
CAUTION = 0.25
TURN = "<|im_start|>user\nTell a long story about {} sailors.<|im_end|>\n<|im_start|>assistant\n"


def reward(tokens):
    return sum(tokens[-ANSWER_TOKENS:]) % 4 == 0


def seed_at(seed, position):
    """The seed whose first draw has the random numbers of this one's draw at `position`."""
    state = seed + (position << draws._LANE_BITS) * draws._GAMMA
    return (state + (1 << 63)) % (1 << 64) - (1 << 63)


@torch.inference_mode()
def examine(model, prompt, tokens, seed):
    """The proved sample, the nats that it loses, and each rival's margin, position and token."""
    (part,) = prefill(model, [Sample(prompt, tokens)])
    hidden = part.hidden[part.rows]
    logits = logits_of(model, hidden).float()
    rows = torch.arange(len(tokens))
    seeds = torch.full_like(rows, seed)
    true = draws.Distributions(logits, 1.0)
    winners = true.draw(rows, seeds, rows)[:, None]
    vocabulary = torch.arange(logits.shape[1])
    same_bucket = vocabulary // draws._BUCKET == winners // draws._BUCKET
    rivals = []
    for barred in (same_bucket, ~same_bucket | (vocabulary == winners)):
        rival = draws.Distributions(logits.masked_fill(barred, -1e9), 1.0).draw(rows, seeds, rows)
        margins = true.margins(rows, seeds, rows, rival)
        rivals += zip(margins.tolist(), rows.tolist(), rival.tolist(), strict=True)
    lost = float(true.margins(rows, seeds, rows, part.tokens).sum())
    others = sorted(each for each in rivals if each[2] != tokens[each[1]])
    return Completion(tokens, tuple(build_proofs(hidden))), lost, others


def judged(model, work, completions, thresholds):
    assigned = [
        (each, Group(each.slot, each.task.prompt, tuple(made), (0.0,) * GROUP_SIZE))
        for each, made in zip(work, completions, strict=True)
    ]
    pairs = zip(measure(model, assigned, 1.0), assigned, strict=True)
    return dict(
        Counter(judge(m.statistics, g.token_count, thresholds).judgement for m, (_, g) in pairs)
    )


def best_of(engine, work, samples, ties, most):
    """Re-rolls each sample without a reward from its next tie, until it has one or `most` tries."""
    kept = dict(samples)
    for _ in range(most - 1):
        forks = {p: ties[p].pop(0) for p in kept if not reward(kept[p]) and ties[p]}
        if not forks:
            break
        starts = {p: (*samples[p][:at], token) for p, (_, at, token) in forks.items()}
        requests = [
            Request(work[g].task.prompt + start, (seed_at(work[g].seeds[n], len(start)),))
            for (g, n), start in starts.items()
        ]
        length = len(samples[0, 0])
        rest = Sampling(1, length - min(map(len, starts.values())), 1.0)
        for (place, start), (made,) in zip(
            starts.items(), engine.generate(requests, rest), strict=True
        ):
            rerolled = (start + made.tokens)[:length]
            if reward(rerolled):
                kept[place] = rerolled
    return kept


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("precision", choices=PROFILES)
    parser.add_argument("--groups", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=64, help="In each sample.")
    parser.add_argument("--best-of", type=int, default=4)
    arguments = parser.parse_args(["bf16", "--groups=2", "--tokens=24"] if smoke.IS_ON else None)
    folder = find_model(DEFAULT_MODEL)
    rng = random.Random(1)
    thresholds = PROFILES[arguments.precision]
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    model = build_model(folder, arguments.precision)
    engine = TorchEngine(model)
    work = [
        Assignment(
            0,
            slot,
            Task(tuple(tokenizer.encode(TURN.format(2 + slot)).ids), ""),
            "number",
            tuple(rng.getrandbits(63) for _ in range(GROUP_SIZE)),
        )
        for slot in range(arguments.groups)
    ]
    requests = [Request(each.task.prompt, each.seeds) for each in work]
    honest = engine.generate(requests, Sampling(GROUP_SIZE, arguments.tokens, 1.0))
    print("honest groups:", judged(model, work, honest, thresholds), flush=True)

    def examined(place, tokens):
        group, sample = place
        return examine(model, work[group].task.prompt, tokens, work[group].seeds[sample])

    samples = {(g, n): c.tokens for g, made in enumerate(honest) for n, c in enumerate(made)}
    seen = {place: examined(place, tokens) for place, tokens in samples.items()}
    total = len(samples) * arguments.tokens
    size = GROUP_SIZE * arguments.tokens
    worst = limit(thresholds, "noise", "worst_margin", size)
    near = [{at for margin, at, _ in rivals if margin < worst} for *_, rivals in seen.values()]
    print(f"near ties in 1,024 tokens: {1024 * sum(map(len, near)) / total:.0f}")
    # The bias alone is what a group of any length has, and a cheat's own prefill loses no draw.
    left = thresholds.noise.mean_margin.bias * total
    taken = 0
    for margin in sorted(margin for *_, rivals in seen.values() for margin, _, _ in rivals):
        left -= margin
        if left >= 0:
            taken += 1
    print(f"of these, it can take together in a long group: {1024 * taken / total:.1f}")

    room = limit(thresholds, "noise", "mean_margin", size) * size * (1 - CAUTION)
    own = fmean(lost for _, lost, _ in seen.values())
    affordable = min(worst * (1 - CAUTION), room / GROUP_SIZE - own)
    ties = {
        place: [t for t in rivals if t[0] < affordable and t[1] < arguments.tokens - ANSWER_TOKENS]
        for place, (*_, rivals) in seen.items()
    }
    print(f"samples with a tie to re-roll from: {sum(map(bool, ties.values()))} of {len(ties)}")
    kept = best_of(engine, work, samples, ties, arguments.best_of)
    before, after = (sum(map(reward, each.values())) for each in (samples, kept))
    print(f"samples with a reward: {before} honestly, {after} as the best of {arguments.best_of}")
    forged = [
        [examined((g, n), kept[g, n])[0] for n in range(GROUP_SIZE)] for g in range(len(work))
    ]
    print("the cheat's groups:", judged(model, work, forged, thresholds))


if __name__ == "__main__":
    main()
