"""An owner with policies of the tiny model, and the strikes that its review would hand on."""

from contextlib import asynccontextmanager

from msgspec.structs import replace

from node.compute.launch import start_compute
from node.proof.rollouts import Completion, Group, write_groups
from node.proof.thresholds import PROFILES
from node.protocol.envelope import Key, RunKey
from node.protocol.fields import Blob, digest_of, encode
from node.protocol.pool import Invite, Job, JobEntry, Submission, Verdict
from node.protocol.run import Sampling, Source
from node.protocol.tasks import Index, Page, Task
from node.runtime.concurrency import background
from tests.support.weights import read_files
from trainer.pool.groups import PendingSubmission
from trainer.pool.jobs import Report
from trainer.pool.membership.member import Member
from trainer.state.evidence import EvidenceStore

FP32 = PROFILES["fp32"]


def skewed(completion):
    """Every value of its proof is one too high, which makes a group of a few tokens marginal."""
    (proof,) = completion.proofs
    constant = (int.from_bytes(proof[2:4]) + 1).to_bytes(2)
    return Completion(completion.tokens, (proof[:2] + constant + proof[4:],))


class Court:
    def __init__(self, loopback, tiny, owner):
        self.owner, self.tiny = owner, tiny
        self.recipe = loopback.run.body.recipe
        self.compute = start_compute(self.recipe)
        self.key = RunKey(loopback.key, loopback.run.digest)
        self.folder = loopback.folder / "evidence"
        self.worker, self.manifests, self.kept = self.member(), [], []

    def member(self):
        key = Key()
        member = Member(Invite(key.public, "0" * 64, ("number",), False), None, 0.0)
        member.sign = RunKey(key, self.key.run).sign
        return member

    async def publish(self):
        """The same weights, with a note that tells this step's checkpoint from the others."""
        step = len(self.manifests)
        files = read_files(self.tiny.folder) | {"step.txt": b"%d" % step}
        self.manifests.append((await self.owner.publish(files, step)).digest)

    async def submit(self, slots, by=None, marginal=True):
        by, step = by or self.worker, len(self.manifests) - 1
        work = await self.owner.swarm.new_assignments().of(by.invite, step, slots)
        groups = self.compute.generator.make_groups(self.tiny.folder, work, self.recipe.sampling)
        if marginal:
            groups = [
                Group(g.slot, g.prompt, tuple(map(skewed, g.completions)), g.rewards)
                for g in groups
            ]
        parquet = write_groups(groups)
        body = Submission(
            step, self.manifests[-1], slots[0], len(slots), digest_of(parquet), ("number",)
        )
        return PendingSubmission(by.sign(body), by.invite, parquet)

    def report(self, validator, sent, finding):
        body = sent.record.body
        entry = JobEntry(sent.invite, body.step, tuple(body.slots), body.parquet)
        job = self.key.sign(Job("0" * 64, body.manifest, FP32, False, (entry,)))
        findings = (finding,) * body.groups
        return Report(job, validator.sign(Verdict(job.digest, (findings,))), findings)

    @asynccontextmanager
    async def open_archive(self, keep=3):
        swarm = self.owner.swarm
        parts = (swarm.run, self.key, lambda: FP32, swarm.blobs, self.owner.checkpoints)
        archive = EvidenceStore(self.folder, keep, *parts, lambda _, path: self.kept.append(path))

        async def put(strike):
            archive.strikes.put_nowait(strike)
            await archive.strikes.join()

        async with background(archive.run()):
            yield put

    async def archive(self, *strikes, **rules):
        """Each call has an archive of its own, as if the trainer had been restarted."""
        async with self.open_archive(**rules) as put:
            for strike in strikes:
                await put(strike)


async def open_court(loopback, tiny):
    page = encode(Page((Task((1, 2, 3, 4, 5), "1"),)))
    index = encode(Index(((0, Blob.of(page)),)))
    sources = (Source("number", 1, 1, Blob.of(index)),)
    loopback.define(replace(tiny.recipe, sources=sources, sampling=Sampling(2, 1, 1.0)))
    court = Court(loopback, tiny, await loopback.owner())
    for blob in (page, index):
        court.owner.swarm.store.put(blob)
    await court.publish()
    return court
