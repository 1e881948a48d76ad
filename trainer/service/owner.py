"""The owner's answer to every RPC of a member."""

from collections.abc import Callable
from functools import lru_cache

from node.compute.gradient_files import GradientFiles
from node.net.heads import Heads
from node.proof.group_files import GroupFiles
from node.protocol.diagnosis import Diagnosis
from node.protocol.envelope import RunKey
from node.protocol.gradients import GradientPiece, GradientRequest, WeightsRequest
from node.protocol.pool import Heartbeat, JobRequest, LeaseRequest, Log, Submission, Verdict
from node.protocol.tickets import Join
from node.runtime.concurrency import Condition, loop_time
from trainer.metrics.timeline import Timeline
from trainer.pool.pipeline import Pipeline
from trainer.pool.slashing import Strike
from trainer.service.dispatch import Dispatch, Handler
from trainer.service.gradients import GradientService
from trainer.service.heartbeats import Heartbeats
from trainer.service.logs import Logs
from trainer.service.submissions import Submissions
from trainer.service.validation import Validation


class OwnerService:
    """Builds a handler for each kind of RPC, with the parts of the pipeline that it uses.

    `save` writes the pipeline's edits to disk, and is called before anything is told of them.
    `answer_join` lets newcomers in, where they need a ticket or the run's record.
    """

    def __init__(
        self,
        key: RunKey,
        heads: Heads,
        pipeline: Pipeline,
        files: GroupFiles,
        save: Callable[[], None],
        on_strike: Callable[[Strike], None],
        answer_join: Handler | None = None,
        gradient_files: GradientFiles | None = None,
        diagnosis: Callable[[], Diagnosis | None] = lambda: None,
    ) -> None:
        #: Notified of whatever may alter the head, or end a wait.
        self.changes = Condition()
        self.timeline = Timeline()
        self._save = save
        pool, commands, steps = pipeline.pool, pipeline.commands, pipeline.steps

        # Working it out goes through the members, so it is done once a second and not for each.
        @lru_cache(1)
        def activity_at(_second: int) -> str:
            return steps.activity

        heartbeats = Heartbeats(
            key,
            heads,
            pool,
            commands,
            self.changes.notify,
            lambda: activity_at(int(loop_time())),
            diagnosis,
        )
        self._submissions = Submissions(
            key,
            files,
            pool,
            pipeline.scheduler,
            steps,
            pipeline.intake,
            self.changes,
            self.timeline,
        )
        self._validation = Validation(
            key=key,
            files=files,
            pool=pool,
            jobs=pipeline.jobs,
            practices=pipeline.practices,
            verdicts=pipeline.verdicts,
            changes=self.changes,
            timeline=self.timeline,
            on_strike=on_strike,
        )
        self._gradient_jobs = pipeline.gradients
        self._gradients = GradientService(
            key=key,
            files=gradient_files or GradientFiles(files.recipe),
            rules=pipeline.rules,
            pool=pool,
            jobs=pipeline.gradients,
            checking=pipeline.jobs,
            changes=self.changes,
        )
        self.logs = Logs(key.run, pool, commands, self.changes.notify)
        handlers: dict[str, Handler] = {
            Heartbeat.KIND: heartbeats.answer,
            LeaseRequest.KIND: self._submissions.answer_request,
            Submission.KIND: self._submissions.answer_submission,
            JobRequest.KIND: self._validation.answer_request,
            Verdict.KIND: self._validation.answer_verdict,
            GradientRequest.KIND: self._gradients.answer_request,
            WeightsRequest.KIND: self._gradients.answer_weights,
            GradientPiece.KIND: self._gradients.answer_piece,
            Log.KIND: self.logs.answer,
        }
        if answer_join:
            handlers[Join.KIND] = answer_join
        self.answer = Dispatch(key, handlers, save).answer

    def hand_out(self) -> None:
        """Give work to the members that are waiting for some, the most urgent kind first."""
        self._gradients.hand_out()
        self._validation.hand_out(self._gradient_jobs.is_computing)
        self._submissions.hand_out()
        self._save()

    def note_change(self) -> None:
        """Save and act on a change to the pipeline that no member's RPC has made."""
        self._save()
        self.changes.notify()
