"""Builds the owner's side of the pool: the answer to every call, and the control of the run."""

import time
from collections.abc import Callable
from functools import lru_cache

from node.protocol.envelope import RunKey
from node.protocol.pool import Heartbeat, JobRequest, LeaseRequest, Log, Submission, Verdict
from node.protocol.run import recipe_of
from node.protocol.tickets import Join
from node.runtime.concurrency import Condition
from node.swarm import Swarm
from trainer.metrics.timeline import Timeline
from trainer.pool.pipeline import Pipeline
from trainer.pool.review import Strike
from trainer.service.admission import Admission
from trainer.service.control import Control
from trainer.service.dispatch import Dispatch, Handler
from trainer.service.heartbeats import Heartbeats
from trainer.service.logs import Logs
from trainer.service.relays import build_relays
from trainer.service.submissions import Submissions
from trainer.service.validation import Validation
from trainer.state.tickets import Tickets


class OwnerService:
    """For code that builds other parts. `save` writes the pipeline's edits to disk."""

    def __init__(
        self,
        key: RunKey,
        swarm: Swarm,
        pipeline: Pipeline,
        tickets: Tickets,
        trusted_relays: tuple[str, ...],
        save: Callable[[], None],
        on_strike: Callable[[Strike], None],
    ) -> None:
        #: Notified of whatever may alter the head, or end a wait.
        self.changes = changes = Condition()
        self.timeline = timeline = Timeline()
        pool, commands, steps, review = (
            pipeline.pool,
            pipeline.commands,
            pipeline.steps,
            pipeline.review,
        )
        # Working it out goes through the members, so not for each one's heartbeat.
        activity = lru_cache(1)(lambda _: steps.activity)
        heartbeats = Heartbeats(
            key,
            swarm.heads,
            pool,
            commands,
            changes.notify,
            lambda: activity(int(time.monotonic())),
        )
        submissions = Submissions(
            key,
            recipe_of(swarm.run),
            pool,
            pipeline.scheduler,
            steps,
            pipeline.intake,
            changes,
            timeline,
        )
        validation = Validation(key, pool, pipeline.jobs, review, changes, timeline, on_strike)
        logs = Logs(key.run, pool, commands, changes.notify)
        admission = Admission(key, swarm.run, swarm.heads, pool, tickets)
        handlers: dict[str, Handler] = {
            Join.KIND: admission.answer,
            Heartbeat.KIND: heartbeats.answer,
            LeaseRequest.KIND: submissions.answer_request,
            Submission.KIND: submissions.answer_submission,
            JobRequest.KIND: validation.answer_request,
            Verdict.KIND: validation.answer_verdict,
            Log.KIND: logs.answer,
        }

        def on_order() -> None:
            save()
            changes.notify()

        def hand_out() -> None:
            validation.hand_out()
            submissions.hand_out()
            save()

        #: Gives work to the members that are waiting for some.
        self.hand_out = hand_out
        self.answer = Dispatch(key, handlers, save).answer
        self.relays = build_relays(swarm, pool, self.answer, trusted_relays, admission.admits_relay)
        self.control = Control(pool, review, commands, logs, tickets, on_order)
