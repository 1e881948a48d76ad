"""Differences in rewards that are nobody's fault. They drop a group, and never count as fraud."""

from msgspec.structs import replace

from node.protocol.findings import Check, Finding
from node.protocol.run import Sampling, is_plugin


def check_of_failures(sampling: Sampling) -> Check:
    """The check under which to drop a group that its worker says has failed."""
    return Check.ENVIRONMENT_FAILED if sampling.max_turns else Check.GRADING_FAILED


def downgraded(finding: Finding, grader: str) -> Finding:
    """The finding as it is to count. Nobody is blamed for what a plug-in gives."""
    if is_plugin(grader):
        why = f"{grader} gave the worker and the validator different rewards"
        return downgrade_reward(finding, Check.USERS_CODE, why)
    return finding


def downgrade_reward(finding: Finding, check: Check, why: str) -> Finding:
    """Make a finding against a reward inconclusive. Any other is returned as it is."""
    if finding.judgement == "accepted" or finding.check not in (Check.REWARD, Check.REGRADING):
        return finding
    detail = f"{why} ({finding.detail:.200})"
    return replace(finding, judgement="inconclusive", check=check, detail=detail)
