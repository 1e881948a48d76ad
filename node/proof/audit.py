"""What can be said of an uncertified validator's finding. No torch.

Such a validator is not given the worker's proofs. It returns witnesses, its own top values, which
only a true prefill gets right. Agreement with the proofs lets its word stand. It is blamed only by
comparison with a certified validator, because the worker can make its proofs as wrong as it likes.
"""

import math
from collections.abc import Iterable
from statistics import fmean

from node.proof import polynomial
from node.proof.polynomial import TOP, Distance, Witness
from node.proof.rollouts import Group
from node.proof.thresholds import MARGINS, Level, judge, limit
from node.protocol.findings import MAX_WITNESSES, Check, Finding
from node.protocol.tasks import CHUNK_TOKENS
from node.protocol.thresholds import Statistics, Thresholds

_NO_PREFILL = Finding("fraud", Check.WITNESS, "it does not show a prefill of every sample")


def check_witnesses(group: Group, finding: Finding, width: int, thresholds: Thresholds) -> Finding:
    """Judges a validator's witnesses by the worker's proofs.

    A failure may be either's, so it calls for an audit, no more.
    """
    witnesses = _witnesses(group, finding, width)
    proofs = [each.proofs[-1] for each in group.completions[:MAX_WITNESSES]]
    if not witnesses or not all(map(polynomial.is_well_formed, proofs)):
        return _NO_PREFILL
    return _judge(group, map(polynomial.distance_from_proof, witnesses, proofs), thresholds)


def audit(
    group: Group, claimed: Finding, certified: Finding, width: int, thresholds: Thresholds
) -> Finding:
    """Judge a validator by what a certified one found in the same group. No proof is looked at.

    It is fraud only where the two are so far apart that noise cannot lie between them. Graders may
    differ on a reward, so that is never more than inconclusive.
    """
    if not _is_borderline(group, claimed, certified, thresholds):
        match claimed.judgement, certified.judgement:
            case "fraud", "accepted":
                detail = f"it accused a sound group of failing {claimed.check}"
                return _fault(Check.FALSE_ACCUSATION, detail, claimed.check)
            case "accepted", "fraud" if certified.check != Check.TOPLOC:  # It was given no proofs.
                detail = f"it approved a group that fails {certified.check}"
                return _fault(Check.FALSE_APPROVAL, detail, certified.check)
    if claimed.judgement != "accepted":
        return Finding("accepted")
    if not _witnesses(group, claimed, width):
        return _NO_PREFILL
    if certified.check == Check.ROUTING:  # It may have been unlucky, or in league with the worker.
        return Finding(
            "inconclusive", Check.ROUTING, f"it approved a group with {certified.detail}"
        )
    return _compare_witnesses(group, claimed, certified, width, thresholds) or Finding("accepted")


def _compare_witnesses(
    group: Group, claimed: Finding, certified: Finding, width: int, thresholds: Thresholds
) -> Finding | None:
    """Judges one's witnesses by the other's. A group that failed before its prefill has none."""
    shown, trusted = (_witnesses(group, each, width) for each in (claimed, certified))
    if not (shown and trusted):
        return None
    return _judge(group, map(polynomial.distance_between, shown, trusted), thresholds)


def audit_practice(
    group: Group, claimed: Finding, certified: Finding, width: int, thresholds: Thresholds
) -> Finding | None:
    """What a group shows of a validator's device. Its witnesses count whatever it has found."""
    audited = audit(group, claimed, certified, width, thresholds)
    compared = _compare_witnesses(group, claimed, certified, width, thresholds)
    if compared and compared.judgement != "accepted":
        return compared
    return audited if audited.judgement == "fraud" else compared


def witnessed_tokens(group: Group) -> int:
    return sum(_rows(group))


def counts_against_validator(audited: Finding) -> bool:
    """Whether an audit's finding is a strike. Only routing and an unlike device are not."""
    return audited.judgement != "accepted" and audited.check not in (
        Check.ROUTING,
        Check.ROUNDING,
        Check.HISTORY,
    )


def _is_borderline(
    group: Group, claimed: Finding, certified: Finding, thresholds: Thresholds
) -> bool:
    """Whether the certified margins, give or take `noise`, would lead to the claimed judgement.

    Where a run's `gross` is under twice its `noise`, a worker could pick tokens that fall between.
    """
    tokens = group.token_count
    statistics = certified.statistics

    def most(level: Level, name: str) -> float:
        return limit(thresholds, level, name, tokens)

    if (claimed.judgement, certified.check) == ("accepted", Check.SAMPLING):
        return all(statistics.get(n, math.inf) <= 2 * most("noise", n) for n in MARGINS)
    if (claimed.judgement, claimed.check) == ("fraud", Check.SAMPLING):
        return any(statistics.get(n, 0) + most("noise", n) > most("gross", n) for n in MARGINS)
    return False


def _rows(group: Group) -> list[int]:
    """The tokens in the last chunk of each sample that gets a witness."""
    return [(len(each.tokens) - 1) % CHUNK_TOKENS + 1 for each in group.completions[:MAX_WITNESSES]]


def _witnesses(group: Group, finding: Finding, width: int) -> list[Witness]:
    """All the witnesses that are due, or none if one is missing or malformed."""
    counts = [min(TOP, rows * width) for rows in _rows(group)]
    found = list(filter(None, map(polynomial.read_witness, finding.witnesses, counts)))
    return found if len(found) == len(counts) else []


def _judge(group: Group, distances: Iterable[Distance], thresholds: Thresholds) -> Finding:
    measured = list(distances)
    errors = [each.mantissa_mean for each in measured]
    mismatches = max(each.exponent_mismatches for each in measured)
    statistics = Statistics(mismatches, max(errors), fmean(errors), 0, 0)
    found = judge(statistics, witnessed_tokens(group), thresholds)
    check = Check.ROUTING if found.check == Check.ROUTING else Check.WITNESS
    return Finding(found.judgement, check, found.detail, found.statistics)


def _fault(name: Check, detail: str, check: Check) -> Finding:
    return Finding("inconclusive" if check == Check.REWARD else "fraud", name, detail)
