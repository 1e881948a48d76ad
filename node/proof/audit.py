"""What can be said of an uncertified validator's finding. No torch.

Such a validator is not given the worker's proofs. It returns witnesses, its own top values, and
only a true prefill makes those agree with the proofs. That also checks the worker's weights.
"""

from statistics import fmean

from node.proof.polynomial import TOP, witness_distance
from node.proof.rollouts import Group
from node.proof.thresholds import judge
from node.protocol.pool import MAX_WITNESSES, Finding
from node.protocol.run import Figures, Thresholds
from node.protocol.tasks import CHUNK_TOKENS


def check_witnesses(group: Group, finding: Finding, width: int, thresholds: Thresholds) -> Finding:
    """A failure is the worker's or the validator's. Only a certified validator can tell whose."""
    completions = group.completions[:MAX_WITNESSES]
    rows = [(len(each.tokens) - 1) % CHUNK_TOKENS + 1 for each in completions]
    distances = [
        distance
        for witness, each, count in zip(finding.witnesses, completions, rows, strict=False)
        if (distance := witness_distance(witness, each.proofs[-1], min(TOP, count * width)))
    ]
    if len(distances) < len(completions):
        return Finding("fraud", "witness", "it does not show a prefill of every sample")
    errors = [each.mantissa_mean for each in distances]
    mismatches = max(each.exponent_mismatches for each in distances)
    found = judge(Figures(mismatches, max(errors), fmean(errors), 0, 0), sum(rows), thresholds)
    return Finding(found.judgement, "witness", found.detail, found.figures)


def audit(
    group: Group, claimed: Finding, certified: Finding, width: int, thresholds: Thresholds
) -> Finding:
    """Judge a validator by what a certified one found in the same group.

    It is fraud only where the two are so far apart that noise cannot lie between them. Graders may
    differ on a reward, so that is never more than inconclusive.
    """
    match claimed.judgement, certified.judgement:
        case "fraud", "accepted":
            detail = f"it accused a sound group of failing {claimed.check}"
            return _fault("false-accusation", detail, claimed.check)
        case "accepted", "fraud" if certified.check != "toploc":  # It was not given the proofs.
            detail = f"it approved a group that fails {certified.check}"
            return _fault("false-approval", detail, certified.check)
        case "accepted", "accepted":
            return check_witnesses(group, claimed, width, thresholds)
    return Finding("accepted")


def _fault(name: str, detail: str, check: str) -> Finding:
    return Finding("inconclusive" if check == "reward" else "fraud", name, detail)
