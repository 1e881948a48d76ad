"""Builds the parts of a prepared run, each from those before it, and runs them until it ends."""

import asyncio
from collections.abc import Coroutine, Iterator
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Any

from node.compute.gradient_files import GradientFiles
from node.compute.sharing import Priority
from node.network import Network
from node.proof.group_files import GroupFiles
from node.protocol.envelope import RunKey, Signed
from node.protocol.fields import short
from node.protocol.run import Head, Policy
from node.rewards.capabilities import Capabilities
from node.roles.ledger_copy import LedgerCopy
from node.runtime.child import Child, ChildFailed
from node.runtime.concurrency import background
from node.swarm import Swarm
from trainer import parts
from trainer.children import Children
from trainer.dashboard.dashboard import Dashboard
from trainer.dashboard.samples import Samples
from trainer.diagnosis.bulletin import Bulletin
from trainer.diagnosis.diagnoser import Diagnoser
from trainer.diagnosis.signal import SignalWatch
from trainer.ending import Closing, tell_of_result, write_result
from trainer.feed import Ending, Feed
from trainer.learning import Learning, NoLearning, OwnLearning
from trainer.loop import TrainingLoop
from trainer.metrics.events import Events
from trainer.metrics.gain import Gain
from trainer.publishing.cumulative import CumulativeDeltas
from trainer.publishing.heads import HeadPublisher
from trainer.publishing.invitation import directions_to, invitation
from trainer.publishing.policies import Policies
from trainer.publishing.publisher import build_publisher
from trainer.publishing.succession import announce_end, announce_final_heads
from trainer.run.launch import ModelProcess
from trainer.run.prepare import PreparedRun
from trainer.service.admission import Admission
from trainer.service.control import Control, open_control
from trainer.service.grading import grade_submissions
from trainer.service.own_members import OwnMember
from trainer.service.owner import OwnerService
from trainer.service.relays import build_relays, join_as_owner
from trainer.shared_step import SharedStep
from trainer.state.commits import Commits
from trainer.state.database import Database
from trainer.state.evidence import EvidenceStore, replay_command
from trainer.state.kept import KeptPolicies
from trainer.state.tickets import Tickets
from trainer.state.transcripts import Transcripts

# Kept whole beside the snapshot: the newest policy, and those that the validator is still checking.
_SPARE_POLICIES = 3


async def serve_run(
    *,
    run: PreparedRun,
    network: Network,
    swarm: Swarm,
    process: Child[ModelProcess],
    children: Children,
    database: Database,
    tickets: Tickets,
    events: Events,
    bulletin: Bulletin,
    scratch: Path,
    capabilities: Capabilities,
    ended_heads: list[Signed[Head]],
) -> Ending:
    """Serve the run to its swarm, and train. `ended_heads` are those of the home's other runs."""
    config, results, home = run.config, run.results, network.home
    key = RunKey(home.key, swarm.run.digest)
    own_members = children.workers
    if config.pool.own_validator:
        own_members = [children.validator, *own_members]

    # The checkpoints. Whatever a worker or a validator may still need must stay available.
    checkpoints = swarm.new_checkpoints(_SPARE_POLICIES)
    keep = config.training.staleness_limit + 2
    publisher = build_publisher(
        home, swarm, checkpoints, keep, parts.base_offer(run), config.pool.public
    )

    # The pool, which decides, and what is kept of its groups.
    pipeline = parts.build_pipeline(run, home.key.seed, children)
    pool, steps, commands = pipeline.pool, pipeline.steps, pipeline.commands
    rollouts = parts.open_rollouts(run, pipeline, database.progress.saved)
    evidence_folder = results.folder / "evidence"
    code = capabilities.flags(swarm.run.body.graders)
    replay = partial(replay_command, folder=evidence_folder, code=code)
    evidence = EvidenceStore(
        folder=evidence_folder,
        keep=config.verification.keep_checkpoints,
        run=swarm.run,
        key=key,
        thresholds=lambda: pipeline.practices.thresholds,
        blobs=swarm.blobs,
        checkpoints=checkpoints,
        on_kept=lambda member, path: events.slashed(member, path, replay(member) or ""),
    )

    # The service, which answers the members, and the head, which tells them what is wanted.
    files = GroupFiles(run.recipe)
    admission = Admission(key, swarm.run, swarm.heads, pool, tickets)
    service = OwnerService(
        key=key,
        heads=swarm.heads,
        pipeline=pipeline,
        files=files,
        save=partial(database.record, pipeline.durable),
        on_strike=evidence.strikes.put_nowait,
        answer_join=admission.answer,
        diagnosis=lambda: bulletin.diagnosis,
    )
    relays = build_relays(swarm, pool, service.answer, config.pool.relays, admission.admits_relay)
    head_publisher = HeadPublisher(
        signer=publisher,
        service=service,
        steps=steps,
        pool=pool,
        commands=commands,
        practices=pipeline.practices,
        ledger=parts.open_ledger(key, database, pipeline.durable, swarm.store),
        own_relays=config.pool.relays,
        count_relays=lambda: len(relays.attached),
        memory=run.memory,
    )

    # The policy that the run starts from, or resumes at.
    policies = Policies(
        learner=process,
        publisher=publisher,
        checkpoints=checkpoints,
        catalog=swarm.catalog,
        database=database,
        curriculum=pipeline.curriculum,
        size=2 * run.recipe.trained_parameters,
        scratch=scratch,
    )
    available = await parts.publish_first(run, policies, process, database.progress.saved)
    first = available[-1]
    database.resume(pipeline, available, files)
    head_publisher.announce(first)

    # The training loop.
    kept = KeptPolicies(results.checkpoints, config.keep, checkpoints)
    evaluation = parts.build_evaluation(run, checkpoints, children, events, kept)
    consume = partial(database.consume, state=pipeline.durable)
    own_keys = [worker.key.public for worker in children.workers]
    gain = Gain(pool, pipeline.batches, own_keys, lambda: children.generating_speed)
    events.shares = gain.shares
    learning: Learning
    if results.only_generates:
        learning = NoLearning(swarm.run, first.manifest, consume, database, rollouts)
    else:
        learner = process.remote.learner
        commits = Commits(results, database, learner.save, run.recipe.trained_parameters)
        shared_step = SharedStep(
            rules=config.training,
            sampling=run.recipe.sampling,
            learner=learner,
            claim=partial(process.claim, Priority.GRADIENT),
            files=GradientFiles(run.recipe),
            jobs=pipeline.gradients,
            service=service,
            gain=gain,
        )
        learning = OwnLearning(
            config,
            swarm.run,
            shared_step.take,
            consume,
            policies,
            commits,
            service.timeline,
            rollouts,
            kept,
        )
    feed = Feed(steps, commands, service.changes)
    evaluator = None if results.only_generates else evaluation
    loop = TrainingLoop(config, first, feed, learning, head_publisher.announce, events, evaluator)

    # What the owner sees and commands.
    signal = SignalWatch(short(key.run), run.recipe.sampling, config.training.filtered_limit)
    pipeline.triage.on_graded = signal.see
    diagnoser = Diagnoser(
        config=config,
        bulletin=bulletin,
        pool=pool,
        steps=steps,
        commands=commands,
        gradients=pipeline.gradients,
        events=events,
        signal=signal,
        own_trouble=partial(_own_trouble, own_members),
        reward_trouble=lambda: run.grader.trouble if run.grader else None,
    )
    dashboard = Dashboard(
        config=config,
        steps=steps,
        run=swarm.run,
        heads=swarm.heads,
        catalog=swarm.catalog,
        pool=pool,
        jobs=pipeline.jobs,
        timeline=service.timeline,
        events=events,
        samples=Samples(Transcripts(results.rollouts, results.description, run.recipe)),
        replay=replay,
        bulletin=bulletin,
    )
    control = Control(
        pool,
        pipeline.practices,
        pipeline.slashing,
        commands,
        service.logs,
        tickets,
        service.note_change,
    )
    ledger_copy = LedgerCopy(home.path, swarm.run, swarm.heads, swarm.blobs, swarm.bans)
    closing = Closing(
        results, swarm.heads, head_publisher, ledger_copy, pipeline.batches, rollouts, dashboard
    )

    def chores() -> Iterator[Coroutine[Any, Any, None]]:
        """What goes on beside the training loop."""
        if not results.only_generates:
            yield _watch(process)
            yield children.keep_timing()
        yield diagnoser.run()
        yield ledger_copy.follow()
        yield head_publisher.run()
        yield checkpoints.keep_up()
        yield CumulativeDeltas(
            key, swarm, publisher.base_history, checkpoints, head_publisher.sign
        ).run()
        yield evidence.run()
        yield relays.attend()
        yield rollouts.run()
        yield announce_final_heads(network.dht, ended_heads)
        if run.grader:
            answers = run.grader.assignments(swarm.blobs.manifest)
            grading = grade_submissions(
                run.grader, answers, pipeline.jobs, pipeline.triage, service
            )
            # A stop may take the reward away, which is no failure of it. Its groups then wait.
            yield feed.until_interrupted(grading)
        for member in own_members:
            yield member.run(home.next_sequence, swarm, checkpoints, service.answer)

    async with AsyncExitStack() as stack:
        stack.enter_context(
            network.monitor.showing(dashboard.pages(), dashboard.gauges, diagnoser.trouble)
        )
        await stack.enter_async_context(closing.saving_the_page())
        await stack.enter_async_context(open_control(home.path, control))
        directions = directions_to(network, swarm.run.body, capabilities)
        join, ticket = invitation(network, swarm.run, tickets, directions, config.pool.public)
        events.ready(
            network.address,
            key.run,
            first.step,
            network.monitor.url,
            swarm.run.signer,
            join,
            ticket,
        )
        bulletin.prints_json = events.as_json
        if run.grader:
            events.reward(first.step, run.grader.functions)
        await join_as_owner(network, relays, key.run if config.pool.public else None)
        await stack.enter_async_context(
            network.serve(swarm, ("trainer",), service.answer, relays=relays)
        )
        await stack.enter_async_context(background(*chores()))

        try:
            if results.only_generates:
                await evaluation.of(Policy(0, first.manifest))
            ending = await loop.run()
        except BaseException:
            await closing.stop()
            raise

        await evidence.strikes.join()
        last = swarm.heads.current.newest
        await write_result(results, checkpoints, last, process.remote, pool, config.output_dir)
        await closing.finish(ending.reason)
        bulletin.end(diagnoser.ending(ending.reason, has_failed=bool(ending.failure)))
        await closing.save_page()
        tell_of_result(events, results, pool, database.progress.saved, ending.reason)
        await _tell_swarm_of_end(network, swarm)
    return ending


async def _watch(process: Child[ModelProcess]) -> None:
    """The batch that the loop is waiting for may have been this very process's to make."""
    while process.is_running:
        await asyncio.sleep(1.0)
    raise ChildFailed("the learner's process has ended")


def _own_trouble(own_members: list[OwnMember]) -> str | None:
    for member in own_members:
        if trouble := member.status.trouble():
            return f"{member.status.name}: {trouble}"
    return None


async def _tell_swarm_of_end(network: Network, swarm: Swarm) -> None:
    async with background(network.presence(swarm).announce_head()):
        await network.linger()
    # Only now, so that those who are here get the whole head.
    if swarm.heads.signed and not swarm.heads.is_public:
        await announce_end(network.dht, network.home.key, swarm.heads.signed)
