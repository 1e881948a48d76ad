"""What a trainer leaves behind when its run finishes, or is stopped."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from node.net.heads import Heads
from node.protocol.fields import short
from node.protocol.run import Policy
from node.roles.ledger_copy import LedgerCopy
from node.runtime import disk
from node.runtime.files import write_atomically
from node.runtime.folders import copy_files, update_folder, updating
from node.runtime.portable import make_portable
from node.transfer.checkpoints import Checkpoints
from trainer.dashboard.dashboard import Dashboard
from trainer.metrics.events import Events
from trainer.pool.batches import Batches
from trainer.pool.membership.members import Pool
from trainer.pool.membership.views import describe_member
from trainer.publishing.heads import HeadPublisher
from trainer.run.card import write_card
from trainer.run.launch import ModelProcess
from trainer.state.results import Results
from trainer.state.rollouts import RolloutStore
from trainer.state.strikes import tolerating


@dataclass(frozen=True)
class Closing:
    """Closes a run's books: its last head, its ledger, its rollouts and its dashboard."""

    results: Results
    heads: Heads
    head_publisher: HeadPublisher
    ledger_copy: LedgerCopy
    batches: Batches
    rollouts: RolloutStore
    dashboard: Dashboard

    async def stop(self) -> None:
        """For a run that may be resumed."""
        with tolerating("bring the ledger up to date"):
            self.head_publisher.seal()
            await self.ledger_copy.catch_up()
        await self.rollouts.close(self.batches.step)

    async def finish(self, reason: str) -> None:
        self.head_publisher.finish(reason)
        assert self.heads.signed
        write_atomically(self.results.last_head, self.heads.signed.raw)
        await self.ledger_copy.catch_up()
        self.batches.give_up()
        await self.rollouts.close(self.batches.step)

    @asynccontextmanager
    async def saving_the_page(self) -> AsyncIterator[None]:
        """Around all of a run's tasks. To each of them, another's failure looks like a stop."""
        try:
            yield
        except BaseException as error:
            self.dashboard.bulletin.end_with(error)
            await self.save_page()
            raise

    async def save_page(self) -> None:
        """Once it is known how the trainer has ended."""
        with tolerating("save the dashboard"):
            await self.dashboard.save(self.results.folder / "dashboard.html")


async def write_result(
    results: Results,
    checkpoints: Checkpoints,
    last: Policy,
    process: ModelProcess,
    pool: Pool,
    output_dir: str | None,
) -> None:
    """Write the last policy into the run's folder, as a model and any adapter, each with its card.

    `output_dir` gets the adapter if there is one, and otherwise the model.
    """
    nodes = [describe_member(pool, key) for key in pool.members]

    def write(policy: Path) -> None:
        folders = [results.folder / "model"]
        if lora_spec := results.lora_spec:
            process.learner.export(policy, results.description, lora_spec, results.folder)
            folders.append(results.folder / "adapter")
        else:
            update_folder(policy, folders[0])
        if output_dir:
            with updating(Path(output_dir)) as draft:
                if lora_spec:
                    process.preparer.write_adapter(policy, results.description, lora_spec, draft)
                else:
                    copy_files(policy, draft)
                    make_portable(draft)
            folders.append(Path(output_dir))
        for folder in () if results.only_generates else folders:
            write_card(folder, results, last.step, nodes)

    async with checkpoints.use(last.manifest) as policy:
        await disk.wait_for_room(partial(asyncio.to_thread, write, policy), results.folder)


def tell_of_result(events: Events, results: Results, pool: Pool, steps: int, reason: str) -> None:
    adapter = results.folder / "adapter" if results.lora_spec else None
    nodes = [describe_member(pool, key) for key in pool.members]
    only_generated = short(results.run.digest) if results.only_generates else ""
    events.finished(steps, reason, results.folder / "model", adapter, nodes, only_generated)
