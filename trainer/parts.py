"""The parts of a prepared run that take more than one call to build."""

import math
import time
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from node.model.precision import TINY_MODEL
from node.protocol.envelope import RunKey, Signed
from node.protocol.ledger import LedgerEntry
from node.protocol.run import Policy
from node.runtime import disk
from node.runtime.child import Child
from node.transfer.checkpoints import Checkpoints
from node.transfer.store import Store
from trainer.children import Children
from trainer.metrics.evaluation import Evaluation
from trainer.metrics.events import Events
from trainer.pool.membership.ledger import Ledger
from trainer.pool.pipeline import DurableState, Pipeline
from trainer.publishing.base_model import BaseOffer, revision_of
from trainer.publishing.policies import Policies
from trainer.run.launch import ModelProcess
from trainer.run.prepare import PreparedRun
from trainer.state.database import Database
from trainer.state.kept import Best, KeptPolicies
from trainer.state.rollouts import RolloutStore
from trainer.state.strikes import tolerating


def base_offer(run: PreparedRun) -> BaseOffer:
    """A LoRA run's policies have the base model's weights. A continued or 4-bit run's do not."""
    if run.config.model == TINY_MODEL or run.results.continues or run.config.quantization:
        return BaseOffer()
    return BaseOffer(revision_of(run.config.model), keeps_first=not run.results.lora_spec)


def build_pipeline(run: PreparedRun, secret: bytes, children: Children) -> Pipeline:
    rules = replace(run.config.verification, thresholds=run.thresholds)
    return Pipeline(
        config=replace(run.config, verification=rules),
        run=run.results.run,
        secret=secret,
        certified={*run.config.pool.validators, children.validator.key.public},
        clock=time.monotonic,
        own=[worker.key.public for worker in children.workers],
    )


def open_rollouts(run: PreparedRun, pipeline: Pipeline, step: int) -> RolloutStore:
    results = run.results

    def name_of(key: str) -> str:
        member = pipeline.pool.members.get(key)
        return member.heartbeat.name if member else ""

    def policy_of(step: int) -> int:
        return 0 if results.only_generates else pipeline.batches.policy_for(step)

    # A run that only generates is there for its rollouts.
    limit = math.inf if results.only_generates else run.config.keep.rollouts_gb * 1e9
    store = RolloutStore(results.rollouts, limit, run.recipe.sampling, name_of, policy_of)
    store.resume(step)
    pipeline.batches.on_unused = store.note_unused
    return store


def open_ledger(key: RunKey, database: Database, state: DurableState, store: Store) -> Ledger:
    """Each entry goes into the database, and then into the store, from which peers copy it."""

    def keep(entry: Signed[LedgerEntry]) -> None:
        database.append(entry.body.number, entry.raw, state)
        with tolerating("serve the ledger's entry"):  # The next start does.
            disk.block_for_room(partial(store.put, entry.raw), store.root)

    for raw in database.entries():
        store.put(raw)
    return Ledger(key, state.pool, database.entries(), keep, time.monotonic)


async def publish_first(
    run: PreparedRun, policies: Policies, process: Child[ModelProcess], step: int
) -> list[Policy]:
    """Publish the policy of this step. Returns it, after the earlier ones that are available."""
    if not run.results.only_generates:
        await policies.first(process.remote.learner.publish)
        return policies.available()
    write = partial(
        process.remote.preparer.write_model, run.starting_model, run.results.description
    )
    manifest = (await policies.first(write, is_fixed=True)).manifest
    process.close()
    oldest = max(0, step - run.config.training.staleness_limit)
    return [Policy(each, manifest) for each in range(oldest, step + 1)]


def build_evaluation(
    run: PreparedRun,
    checkpoints: Checkpoints,
    children: Children,
    events: Events,
    kept: KeptPolicies,
) -> Evaluation:
    async def on_measured(folder: Path, step: int, rewards: list[float | None]) -> None:
        await kept.measured(folder, Best.of(step, rewards, events.reward_edits))

    is_alone = run.engines.evaluation is not None
    return Evaluation(
        run.tasks,
        checkpoints,
        children.evaluator,
        is_alone,
        events,
        run.grader,
        on_measured,
        run.config.evaluate_samples,
    )
