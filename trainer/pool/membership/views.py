"""The pool as the owner's commands and the dashboard show it."""

from typing import Any

from msgspec.structs import asdict

from trainer.pool.membership.members import Pool


def describe_member(pool: Pool, key: str) -> dict[str, Any]:
    member = pool.members[key]
    beat = member.heartbeat
    state = "alive" if pool.is_alive(key) else "dead"
    if beat.phase == "declined" or (beat.phase == "paused" and pool.is_alive(key)):
        state = beat.phase
    earned = "proven" if pool.is_proven(key) else "new"
    practices = [*filter(None, (pool.practising(key, r) for r in beat.roles if r != "relay"))]
    failure = next((each.failure for each in practices if each.failure), None)
    if practices:
        earned = "failed practice" if failure else "practising"
    return {
        "key": key,
        "name": beat.name,
        "roles": beat.roles,
        "state": "slashed" if member.slashed else state,
        "trust": "certified" if member.invite.certified else earned,
        **asdict(member.totals),
        "submissions": member.submissions,
        "rewards": member.invite.rewards,
        "slashed": member.slashed,
        "fault": member.fault or None,
        "setup": beat.setup,
        "activity": failure or member.fault or beat.declines or beat.activity,
        "hardware": asdict(beat.hardware),
        "metrics": beat.metrics,
    }
