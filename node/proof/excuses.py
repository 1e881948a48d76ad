"""Differences in rewards that are nobody's fault. They drop a group, and never count as fraud."""

from msgspec.structs import replace

from node.protocol.pool import Finding
from node.protocol.run import is_plugin

#: The checks of the findings that stand in for those on a reward.
OTHER_VERSION, USERS_CODE = "grader-version", "users-code"
#: Those of an environment that failed, and of one that gave a validator two results.
ENVIRONMENT_FAILED, UNREPEATABLE = "environment-failed", "unrepeatable"


def excused(finding: Finding, grader: str, run_version: int, oldest_version: int) -> Finding:
    """`oldest_version` is that of the graders, among the worker and the validator."""
    if finding.judgement == "accepted" or finding.check not in ("reward", "regrading"):
        return finding
    if oldest_version < run_version:
        check, why = (
            OTHER_VERSION,
            "the worker or the validator has older graders, and should upgrade",
        )
    elif is_plugin(grader):
        check, why = USERS_CODE, f"{grader} gave the worker and the validator different rewards"
    else:
        return finding
    detail = f"{why} ({finding.detail:.200})"
    return replace(finding, judgement="inconclusive", check=check, detail=detail)


def is_excused(finding: Finding) -> bool:
    return finding.check in (OTHER_VERSION, USERS_CODE, ENVIRONMENT_FAILED, UNREPEATABLE)
