"""The checks that a validator runs on a group. Each has a name, which shows in the finding.

    assignment   the prompt is the one that the slot's draw gives
    termination  each completion ends at its first stop token, or at the length limit
    toploc       the proofs match the hidden states of this policy
    sampling     each token is the one that the sample's seed draws
    reward       each reward is the grader's

`toploc` and `sampling` share one prefill. Neither is enough alone: anyone can prefill a planted
answer and prove it, and a close copy of the policy draws mostly the same tokens.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

import torch
from transformers import PreTrainedModel

from node.engines.model import logits_of
from node.engines.prefill import Prefill, prefill
from node.proof import toploc
from node.proof.rollouts import Completion, Group
from node.proof.sampling import Distributions
from node.protocol.pool import Finding, Judgement
from node.protocol.run import Sampling, Thresholds
from node.protocol.tasks import CHUNK_TOKENS, Assignment

Claim = tuple[Assignment, Group]


@dataclass
class Figures:
    """The worst chunk and the worst token of a group."""

    exponent_mismatches: float = 0.0
    mantissa_error: float = 0.0
    margin: float = 0.0


_CHECK_OF = {"margin": "sampling", "exponent_mismatches": "toploc", "mantissa_error": "toploc"}


def check_form(assignment: Assignment, group: Group, sampling: Sampling) -> Finding | None:
    """The checks that need no model. Rounding cannot explain a failure of these."""
    if group.prompt != assignment.task.prompt:
        return Finding("fraud", "assignment", "the prompt is not the assigned one")
    for sample, completion in enumerate(group.completions):
        *body, last = completion.tokens
        if any(map(sampling.stops_at, body)):
            return Finding("fraud", "termination", f"sample {sample} goes on past a stop token")
        if len(completion.tokens) < sampling.max_tokens and not sampling.stops_at(last):
            return Finding("fraud", "termination", f"sample {sample} ends early")
        if not all(map(toploc.is_well_formed, completion.proofs)):
            return Finding("fraud", "toploc", f"sample {sample} has an impossible modulus")
    return None


@torch.inference_mode()
def measure(model: PreTrainedModel, claims: Sequence[Claim], temperature: float) -> list[Figures]:
    """Run well-formed groups through the model, and compare their proofs and draws with its own."""
    figures = [Figures() for _ in claims]
    owners = [figures[n] for n, (_, group) in enumerate(claims) for _ in group.completions]
    completions = [completion for _, group in claims for completion in group.completions]
    seeds = [seed for assignment, _ in claims for seed in assignment.seeds]
    samples = [(group.prompt, each.tokens) for _, group in claims for each in group.completions]
    for part in prefill(model, samples):
        margins = _margins(model, part, seeds, temperature)
        distances = _distances(part, completions)
        for number, margin, chunks in zip(part.numbers, margins, distances, strict=True):
            worst = owners[number]
            worst.margin = max(worst.margin, margin)
            for chunk in chunks:
                worst.mantissa_error = max(worst.mantissa_error, chunk.mantissa_mean)
                worst.exponent_mismatches = max(
                    worst.exponent_mismatches, chunk.exponent_mismatches
                )
    return figures


def judge(figures: Figures, thresholds: Thresholds) -> Finding:
    measured = {name: float(value) for name, value in asdict(figures).items()}
    levels: list[tuple[Judgement, object]] = [
        ("fraud", thresholds.gross),
        ("inconclusive", thresholds.noise),
    ]
    for judgement, tolerances in levels:
        for name, check in _CHECK_OF.items():
            if measured[name] > (limit := getattr(tolerances, name)):
                detail = f"{name.replace('_', ' ')} {measured[name]:.3g}, limit {limit:g}"
                return Finding(judgement, check, detail, measured)
    return Finding("accepted", figures=measured)


def check_rewards(group: Group, regraded: Sequence[float | None]) -> Finding | None:
    """None in `regraded` is a time-out. A worker's time-out shows as too low a reward."""
    doubt = None
    for sample, (claimed, own) in enumerate(zip(group.rewards, regraded, strict=True)):
        if claimed != (own or 0.0):
            found = "a time-out" if own is None else f"{own:g}"
            detail = f"sample {sample} claims {claimed:g}, regrading gives {found}"
            if own is not None and claimed > own:
                return Finding("fraud", "reward", detail)
            doubt = Finding("inconclusive", "reward", detail)
    return doubt


def _margins(
    model: PreTrainedModel, part: Prefill, seeds: Sequence[int], temperature: float
) -> list[float]:
    seed = part.spread(seeds, torch.int64)
    position = torch.cat([torch.arange(length) for length in part.lengths]).to(seed.device)
    margins = torch.empty(len(seed), device=seed.device)
    for hidden, inside, rows in part.slices(model.config.vocab_size):
        distributions = Distributions(logits_of(model, hidden), temperature)
        margins[inside] = distributions.margins(
            rows, seed[inside], position[inside], part.tokens[inside]
        )
    if margins.isnan().any():
        raise FloatingPointError("the validator's own logits are not finite")
    return [float(each.max()) for each in margins.cpu().split(part.lengths)]


def _distances(part: Prefill, completions: Sequence[Completion]) -> list[list[toploc.Distance]]:
    """For each sample, a distance for each chunk. Equal samples are compared once."""
    hidden = part.hidden.bfloat16().cpu()
    rows = part.rows.tolist()
    distinct: dict[tuple[tuple[int, ...], bytes], int] = {}
    places, start = [], 0
    for number, length in zip(part.numbers, part.lengths, strict=True):
        own, start = rows[start : start + length], start + length
        chunks = [tuple(own[i : i + CHUNK_TOKENS]) for i in range(0, length, CHUNK_TOKENS)]
        pairs = zip(chunks, completions[number].proofs, strict=True)
        places.append([distinct.setdefault(pair, len(distinct)) for pair in pairs])
    distances = toploc.compare(
        [hidden[list(chunk)] for chunk, _ in distinct], [proof for _, proof in distinct]
    )
    return [[distances[place] for place in each] for each in places]
