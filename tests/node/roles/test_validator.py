import asyncio
import itertools
import signal

import pytest
from msgspec.structs import replace

from node.net.rpc import LocalRoute, RpcClient
from node.proof.thresholds import PROFILES
from node.protocol.envelope import Key, kind_of, verify
from node.protocol.fields import digest_of, encode
from node.protocol.findings import Check
from node.protocol.pool import Acknowledgement, Job, JobEntry, Message, Verdict, open_message
from node.protocol.run import OpenStep, Policy
from node.roles.validator import Validator
from node.runtime import watchdog
from node.runtime.child import Child
from node.runtime.concurrency import background
from node.runtime.status import Status
from tests.support.accusations import open_court
from tests.support.waiting import eventually


class Owner:
    """Answers each request with a job of one honest group, once the test asks for a verdict."""

    def __init__(self, court):
        self.court, self.status = court, Status("key", "validator")
        self.is_asked = False
        self._wanted, self._verdicts = asyncio.Queue(), asyncio.Queue()

    def validator(self, checker, node=None):
        node = node or self.court.owner
        caller = RpcClient(
            node.swarm.run, Key(), itertools.count().__next__, LocalRoute(self.answer)
        )
        parts = (node.swarm.heads, node.checkpoints, node.swarm.new_assignments())
        return Validator(caller, None, self.status, *parts, checker)

    async def finding(self, wants_witnesses=False):
        self._wanted.put_nowait(wants_witnesses)
        finding = (await self._verdicts.get()).findings[0][0]
        await eventually(lambda: self.is_asked)
        return finding

    async def answer(self, message, _):
        (raw,), sign = open_message(message).records, self.court.key.sign
        if kind_of(raw) == Verdict.KIND:
            self._verdicts.put_nowait(verify(raw, Verdict, None).body)
            return encode(Message((sign(Acknowledgement(digest_of(raw))).raw,)))
        self.is_asked = True
        wants_witnesses = await self._wanted.get()
        self.is_asked = False
        sent = await self.court.submit([0], marginal=False)
        entry = JobEntry(sent.invite, 0, (0,), digest_of(sent.parquet), wants_witnesses)
        job = Job(digest_of(raw), sent.record.body.manifest, PROFILES["fp32"], True, (entry,))
        return encode(Message((sign(job).raw,), (sent.parquet,)))


@pytest.fixture
async def owner(loopback, tiny):
    return Owner(await open_court(loopback, tiny))


async def test_a_job_with_proofs_gets_witnesses_only_if_it_asks(owner):
    async with background(owner.validator(owner.court.compute.checker).run()):
        found = [await owner.finding(wants_witnesses) for wants_witnesses in (False, True)]
    assert [(f.judgement, len(f.witnesses)) for f in found] == [("accepted", 0), ("accepted", 2)]


async def test_the_next_steps_policy_is_built_before_a_job_needs_it(owner, loopback):
    court = owner.court
    await court.publish()
    await court.publish()
    node = (await loopback.node()).meets(court.owner)
    policies = [Policy(step, digest) for step, digest in enumerate(court.manifests)]
    head, open_steps = node.swarm.heads.current, tuple(OpenStep(p.step, p) for p in policies)
    node.swarm.heads.offer(
        court.key.sign(replace(head, sequence=head.sequence + 1, open_steps=open_steps)).raw
    )
    now, following, later = court.manifests
    del court.manifests[1:]  # So that the job is of step 0.
    async with background(owner.validator(court.compute.checker, node).run()):
        assert (await owner.finding()).judgement == "accepted"
        await eventually(lambda: following in node.checkpoints.whole())
        await node.checkpoints.prune()
    assert set(node.checkpoints.whole()) & {now, following, later} == {now, following}


async def test_a_hung_child_leaves_the_validator_stuck_until_a_job_succeeds(owner, monkeypatch):
    monkeypatch.setattr(watchdog, "LOOK_SECONDS", 0.02)
    monkeypatch.setattr(watchdog, "_STILL_SECONDS", 0.3)
    troubles = []

    class Checker:
        """Its child is stopped in the first job."""

        def validate(self, *arguments):
            troubles.append(owner.status.trouble())
            if len(troubles) == 1:
                with Child(__import__, "os") as child:
                    child.remote.kill(child.remote.getpid(), signal.SIGSTOP)
            return owner.court.compute.checker.validate(*arguments)

    async with background(owner.validator(Checker()).run()):
        failed = await owner.finding()
        assert (failed.judgement, failed.check) == ("inconclusive", Check.ENGINE)
        assert owner.status.state == "stuck"
        assert (await owner.finding()).judgement == "accepted"
        assert owner.status.state == "waiting"
    assert troubles[0] is None
    assert "ended as hung" in troubles[1]
