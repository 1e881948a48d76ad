"""The answer to a worker's submission."""

import asyncio

from node.errors import Refused
from node.net.call_queue import POLL_SECONDS
from node.proof.rollouts import read_groups
from node.protocol.envelope import RunKey, verify
from node.protocol.fields import digest_of
from node.protocol.pool import Parcel, Submission
from node.protocol.run import Recipe
from node.runtime.concurrency import Changes
from trainer.calls.dispatch import Call
from trainer.metrics.timeline import Timeline
from trainer.rollouts.intake import Intake


class Submissions:
    def __init__(
        self, key: RunKey, recipe: Recipe, intake: Intake, changes: Changes, timeline: Timeline
    ) -> None:
        self._key = key
        self._recipe = recipe
        self._intake = intake
        self._changes = changes
        self._timeline = timeline

    async def answer(self, call: Call) -> Parcel:
        submission = verify(call.record, Submission, self._key.run)
        if not (receipt := self._intake.screen(submission)):
            body, key = submission.body, submission.signer
            if len(call.files) != 1 or digest_of(parquet := call.files[0]) != body.parquet:
                raise Refused("damaged", "the Parquet file is not the one that was signed")
            groups = await asyncio.to_thread(read_groups, parquet, body.slots, self._recipe)
            await self._changes.until(lambda: self._intake.has_room_for(key), POLL_SECONDS)
            receipt = self._intake.receive(submission, parquet, groups)
            self._timeline.extend("generation", body.step)
            self._changes.notify()
        return Parcel((self._key.sign(receipt).raw,))
