"""Why no worker is generating, from their last heartbeats. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass

from node.protocol.diagnosis import Cause, Diagnosis, Level
from node.protocol.fields import short
from node.wording import counted
from trainer.diagnosis.inviting import inviting
from trainer.pool.membership.member import Member
from trainer.pool.membership.members import Pool

_NAMED = 3


@dataclass(frozen=True)
class _Wording:
    level: Level
    #: What one worker does, and what several do.
    one: str
    several: str
    remedy: str


_MORE = "Invite more, or add --local 1 to generate on this machine."
# If the workers differ, the first of these counts, since it is the nearest to work.
_WORDINGS = {
    Cause.WORKERS_DOWNLOADING: _Wording(
        "waiting",
        "is still downloading the model",
        "are still downloading the model",
        "Wait. A node that has the base model saves most of the download with --base-model.",
    ),
    Cause.WORKERS_STARTING: _Wording("waiting", "is still starting", "are still starting", ""),
    Cause.CHILD_CRASHED: _Wording(
        "alarm",
        "has had a child process crash",
        "have had a child process crash",
        "It is started anew. If it happens again, its user should set --max-memory lower.",
    ),
    Cause.WORKERS_STUCK: _Wording(
        "alarm", "is stuck", "are stuck", "The node's own log says more. " + _MORE
    ),
    Cause.WORKERS_PAUSED: _Wording(
        "waiting", "is paused", "are paused", "Wait until their users let them go on. " + _MORE
    ),
    Cause.WORKERS_DECLINED: _Wording(
        "alarm",
        "has declined the run",
        "have declined the run",
        "Have their users mend what they lack, or make the run ask for less. " + _MORE,
    ),
    Cause.WORKERS_GONE: _Wording(
        "alarm",
        "has stopped answering",
        "have stopped answering",
        "Ask their users to start them again. " + _MORE,
    ),
}
_BY_HINDRANCE = {
    "downloading": Cause.WORKERS_DOWNLOADING,
    "loading": Cause.WORKERS_STARTING,
    "crashed": Cause.CHILD_CRASHED,
    "stuck": Cause.WORKERS_STUCK,
}


class Workers:
    """The members that were meant to generate, at one moment, by what keeps each from it."""

    def __init__(self, pool: Pool) -> None:
        self.working: list[Member] = []
        self._idle: dict[Cause, list[tuple[Member, str]]] = {}
        for member in pool.members.values():
            beat = member.heartbeat
            is_meant_to = "inference" in beat.roles or beat.declines
            is_undecided = not beat.roles and beat.phase != "ready"
            if member.slashed or not (is_meant_to or is_undecided):
                continue
            if found := _obstacle(pool, member):
                self._idle.setdefault(found[0], []).append((member, found[1]))
            else:
                self.working.append(member)

    @property
    def share_waiting_for_lines(self) -> float:
        waiting = [m for m in self.working if m.heartbeat.hindrance in ("updating", "uploading")]
        return len(waiting) / max(1, len(self.working))

    def diagnosis(self) -> Diagnosis | None:
        """None while any of them works."""
        if self.working:
            return None
        cause = next((each for each in _WORDINGS if each in self._idle), None)
        if cause is None:
            return inviting(
                Diagnosis(
                    Cause.NO_WORKER,
                    "waiting",
                    "No worker has joined, so nothing is generated.",
                    {"workers": 0},
                    remedy="Add --local 1 to generate on this machine, or invite a friend:",
                )
            )
        wording, members = _WORDINGS[cause], self._idle[cause]
        figures = {str(each): float(len(found)) for each, found in self._idle.items()}
        tasks = [member.heartbeat.progress for member, _ in members]
        if times := [each.seconds_left for each in tasks if each and each.seconds_left is not None]:
            figures["seconds_left"] = min(times)
        return Diagnosis(
            cause,
            wording.level,
            f"Nothing is generated: {self._in_words(cause)}.",
            figures,
            (*_named(members), *self.remarks(but=cause)),
            wording.remedy,
        )

    def remarks(self, but: Cause | None = None) -> list[str]:
        """A sentence on those that do not work."""
        found = [self._in_words(each) for each in _WORDINGS if each in self._idle and each != but]
        return [f"Meanwhile {', and '.join(found)}."] if found else []

    def _in_words(self, cause: Cause) -> str:
        count, wording = len(self._idle[cause]), _WORDINGS[cause]
        return f"{counted(count, 'worker')} {wording.one if count == 1 else wording.several}"


def _obstacle(pool: Pool, member: Member) -> tuple[Cause, str] | None:
    """What keeps it from generating, and its own words on that."""
    beat, key = member.heartbeat, member.invite.key
    practice = pool.practising(key, "inference") if "inference" in beat.roles else None
    if practice and practice.failure:
        return Cause.WORKERS_DECLINED, "it has failed its practice, as the trainer's log explains"
    if beat.declines:
        return Cause.WORKERS_DECLINED, beat.declines
    if not pool.is_alive(key):
        return Cause.WORKERS_GONE, f"last seen {beat.activity}"
    if beat.phase == "paused":
        return Cause.WORKERS_PAUSED, beat.activity
    if cause := _BY_HINDRANCE.get(beat.hindrance):
        return cause, str(beat.progress or beat.activity)
    if beat.phase == "starting":
        return Cause.WORKERS_STARTING, beat.activity
    if not member.invite.rewards:
        return Cause.WORKERS_DECLINED, "it has no grader that a certified validator has too"
    return None


def _named(members: Sequence[tuple[Member, str]]) -> list[str]:
    latest = sorted(members, key=lambda each: -each[0].last_seen)[:_NAMED]
    return sorted(f"{m.heartbeat.name} ({short(m.invite.key)}): {words}." for m, words in latest)
