"""One prefill of some groups, which measures their proofs and draws against the model's own."""

from collections.abc import Container, Sequence

import torch
from transformers import PreTrainedModel

from node.model.loading import logits_of
from node.model.prefill import Prefill, prefill, samples_of
from node.proof import toploc
from node.proof.checks import AssignedGroup, Measurement
from node.proof.polynomial import Distance
from node.proof.rollouts import Completion
from node.proof.sampling import Distributions
from node.protocol.findings import MAX_WITNESSES
from node.protocol.run import CandidateRule
from node.protocol.tasks import CHUNK_TOKENS

# The worst that a margin is reported as; records hold no infinities.
_MAX_MARGIN = 1e6


@torch.inference_mode()
def measure(
    model: PreTrainedModel,
    assigned: Sequence[AssignedGroup],
    temperature: float,
    witnessed: Container[int] = (),
    candidates: CandidateRule | None = None,
) -> list[Measurement]:
    """Run well-formed groups through the model, and compare their proofs and draws with its own.

    The groups at the places `witnessed` get witnesses too.
    """
    results = [Measurement() for _ in assigned]
    owners = [
        (number, sample)
        for number, (_, group) in enumerate(assigned)
        for sample in range(len(group.completions))
    ]
    due = [number in witnessed and sample < MAX_WITNESSES for number, sample in owners]
    completions = [completion for _, group in assigned for completion in group.completions]
    seeds = [seed for assignment, _ in assigned for seed in assignment.seeds]
    for part in prefill(model, samples_of(group for _, group in assigned)):
        margins, probabilities = _replay(model, part, seeds, temperature, candidates)
        own = [completions[number] for number in part.pack.numbers]
        distances, witnesses = _against_proofs(part, own, [due[n] for n in part.pack.numbers])
        for place, number in enumerate(part.pack.numbers):
            group, sample = owners[number]
            result = results[group]
            result.margins.append(margins[place])
            result.probabilities[sample] = probabilities[place]
            result.distances += distances[place]
            if place in witnesses:
                result.witnesses[sample] = witnesses[place]
    return results


def _replay(
    model: PreTrainedModel,
    part: Prefill,
    seeds: Sequence[int],
    temperature: float,
    candidates: CandidateRule | None,
) -> tuple[Sequence[torch.Tensor], Sequence[torch.Tensor]]:
    """For each sample, the margin and the probability of each token."""
    seed = part.pack.spread(seeds, torch.int64, model.device)
    position = torch.cat([torch.arange(length) for length in part.pack.lengths]).to(seed.device)
    margins, probabilities = torch.empty(2, len(seed), device=seed.device)
    for hidden, inside, rows in part.slices(model.config.vocab_size):
        distributions = Distributions(logits_of(model, hidden), temperature, candidates)
        tokens = part.tokens[inside]
        margins[inside] = distributions.margins(rows, seed[inside], position[inside], tokens)
        probabilities[inside] = distributions.logprobs(rows, tokens).exp()
    if margins.isnan().any():
        raise FloatingPointError("the validator's own logits are not finite")
    margins = margins.clamp(max=_MAX_MARGIN)
    return margins.cpu().split(part.pack.lengths), probabilities.cpu().split(part.pack.lengths)


def _against_proofs(
    part: Prefill, completions: Sequence[Completion], due: Sequence[bool]
) -> tuple[list[list[Distance]], dict[int, bytes]]:
    """Each sample's distances, and where one is due, the witness of its last chunk."""
    hidden = part.hidden.bfloat16().cpu()
    rows = part.rows.tolist()
    distinct: dict[tuple[tuple[int, ...], bytes], int] = {}  # Equal samples are compared once.
    places = []
    last = {}
    start = 0
    for place, (completion, length) in enumerate(zip(completions, part.pack.lengths, strict=True)):
        own = rows[start : start + length]
        start += length
        chunks = [tuple(own[i : i + CHUNK_TOKENS]) for i in range(0, length, CHUNK_TOKENS)]
        pairs = zip(chunks, completion.proofs, strict=bool(completion.proofs))
        places.append([distinct.setdefault(pair, len(distinct)) for pair in pairs])
        if due[place]:
            last[place] = hidden[list(chunks[-1])]
    distances = toploc.compare(
        [hidden[list(chunk)] for chunk, _ in distinct], [proof for _, proof in distinct]
    )
    witnesses = dict(zip(last, toploc.witnesses(list(last.values())), strict=True))
    return [[distances[place] for place in each] for each in places], witnesses
