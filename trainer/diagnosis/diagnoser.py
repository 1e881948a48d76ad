"""Watches a running trainer, and posts the first cause that holds: the gravest comes first."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median

from msgspec.structs import replace

from node import commands
from node.protocol.diagnosis import Cause, Diagnosis
from node.runtime.child.family import family
from node.runtime.concurrency import loop_time
from node.wording import counted, time_in_words
from trainer.config import Config
from trainer.diagnosis import failures
from trainer.diagnosis.bulletin import Bulletin
from trainer.diagnosis.inviting import inviting
from trainer.diagnosis.pace import Machines, PaceWatch
from trainer.diagnosis.signal import SignalWatch
from trainer.diagnosis.workers import Workers
from trainer.metrics.events import Events
from trainer.metrics.gain import RECENT_STEPS
from trainer.pool.gradients.jobs import GradientJobs
from trainer.pool.membership.commands import Commands
from trainer.pool.membership.members import Pool
from trainer.pool.steps import Obstacle, Steps

_LOOK_SECONDS = 0.25
# A cause that passes sooner, as while a worker changes its role, is never shown.
_SETTLING_SECONDS = 1.5
_PARTS = {
    Obstacle.POLICY: Cause.LEARNER,
    Obstacle.REWARDS: Cause.GRADING,
    Obstacle.VERDICTS: Cause.CHECKING,
}


@dataclass
class Diagnoser:
    """Looks at the run a few times a second, and so also samples what its steps wait for.

    `own_trouble` and `reward_trouble` say what keeps failing in the owner's children or rewards.
    """

    config: Config
    bulletin: Bulletin
    pool: Pool
    steps: Steps
    commands: Commands
    gradients: GradientJobs
    events: Events
    signal: SignalWatch
    own_trouble: Callable[[], str | None]
    reward_trouble: Callable[[], str | None]
    _pace: PaceWatch = field(default_factory=PaceWatch)
    _step_seconds: float = 0.0
    _timed_step: int = 0

    async def run(self) -> None:
        cause, since, looked = self.bulletin.diagnosis.cause, 0.0, loop_time()
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            now = loop_time()
            # A longer gap means that the daemon itself was held still, or its machine asleep.
            found = self.look(min(now - looked, 4 * _LOOK_SECONDS))
            looked = now
            if found.cause != cause:
                cause, since = found.cause, now
            is_first = self.bulletin.diagnosis.cause == Cause.LOADING
            if cause == self.bulletin.diagnosis.cause or now - since >= _SETTLING_SECONDS:
                self.bulletin.post(found)
            elif is_first:
                self.bulletin.post(self._pace.diagnosis(self._machines(0)))
            self.bulletin.note_step(self._done, self._progress())

    def look(self, seconds: float) -> Diagnosis:
        """The diagnosis of this moment, which comes so many seconds after the last look."""
        workers = Workers(self.pool)
        standstill = self._standstill(workers)
        if self._done != self._timed_step:
            self._timed_step, self._step_seconds = self._done, 0.0
        if not standstill:
            self._step_seconds += seconds
            self._pace.note(self.steps.current, self._awaited(workers, seconds))
        if found := self._failure() or self._lack_of_signal() or standstill:
            return found
        pace = self._pace.diagnosis(self._machines(len(workers.working)))
        return replace(pace, details=(*self.signal.remarks(), *workers.remarks()))

    def ending(self, reason: str, has_failed: bool) -> Diagnosis:
        """Of a run that has come to its end. Only a lack of signal makes that a failure."""
        if has_failed:
            found = self.signal.diagnosis() or self.signal.no_signal()
            advice = "Read some answers with their rewards:"
            if found.cause == Cause.CUT_OFF:
                advice = f"Raise sampling.max_tokens. {advice}"
            details = (f"The run has ended, since {reason}.",)
            if found.level == "fine":
                return replace(found, details=details, remedy="Give it harder tasks.")
            return replace(found, details=details, remedy=advice)
        pace = self._pace.diagnosis(self._machines(len(Workers(self.pool).working)))
        remarks = () if pace.cause == Cause.UNMEASURED else (pace.summary,)
        summary = f"The run has finished: {reason}."
        return Diagnosis(Cause.FINISHED, "fine", summary, pace.figures, remarks)

    def trouble(self) -> str | None:
        """For `/health`: what is broken on this machine just now. A restart would mend no other."""
        return self.own_trouble() or self.reward_trouble()

    def _failure(self) -> Diagnosis | None:
        if crash := family.recent_crash():
            return failures.child_crashed(f"it {crash}", family.crashes)
        if trouble := self.own_trouble():
            return failures.child_crashed(trouble, max(1, family.crashes))
        trouble = self.reward_trouble()
        return failures.reward_failing(trouble) if trouble else None

    def _lack_of_signal(self) -> Diagnosis | None:
        return None if self.config.generate_only else self.signal.diagnosis()

    def _standstill(self, workers: Workers) -> Diagnosis | None:
        if self.commands.is_paused:
            return Diagnosis(
                Cause.PAUSED,
                "waiting",
                "The owner has paused the run.",
                remedy="To go on:",
                command=commands.resume_run(),
            )
        if self.steps.current >= self.config.steps:  # It needs no more workers.
            return None
        found = workers.diagnosis()
        if not found and (missing := self.steps.missing_members) > 0:
            return inviting(
                Diagnosis(
                    Cause.TOO_FEW_MEMBERS,
                    "waiting",
                    f"pool.start_with asks for {counted(missing, 'more member')}.",
                    {"missing": missing},
                    remedy="Lower pool.start_with, or make a line for a friend:",
                )
            )
        return found

    def _awaited(self, workers: Workers, seconds: float) -> dict[Cause, float]:
        """Those seconds, by the part that the run is waiting for."""
        if not self.steps.is_awaited:
            return {Cause.LINE if self.gradients.waits_for_lines else Cause.LEARNER: seconds}
        if part := _PARTS.get(self.steps.obstacle):
            return {part: seconds}
        on_lines = seconds * workers.share_waiting_for_lines
        return {Cause.LINE: on_lines, Cause.GENERATION: seconds - on_lines}

    def _machines(self, generating: int) -> Machines:
        return Machines(
            generating=generating,
            checking=len(self.pool.certified_validators()),
            training=self.gradients.machines,
            can_friends_train=self.config.lora is not None,
        )

    @property
    def _done(self) -> int:
        return next(reversed(self.events.history), 0)

    def _progress(self) -> str:
        """The time left goes by the latest steps, and a run in trouble is given none."""
        done, history = self._done, self.events.history
        what = f"{done} of {counted(self.config.steps, 'step')} done; {self.steps.activity}"
        recent = [history[n] for n in range(done - RECENT_STEPS + 1, done + 1) if n in history]
        times = [each["seconds"] for each in recent if "seconds" in each]
        if not times or done >= self.config.steps or self.bulletin.diagnosis.level != "fine":
            return what
        left = max(0.0, median(times) - self._step_seconds)
        in_all = left + median(times) * (self.config.steps - done - 1)
        return f"{time_in_words(left)} left of this step, {time_in_words(in_all)} in all; {what}"
