import asyncio
import json
import shutil

import pytest
from msgspec import UNSET
from msgspec.structs import replace

from node.proof.evidence import Accusation, Evidence, open_evidence
from node.proof.thresholds import PROFILES
from node.protocol.assignments import Assignments
from node.protocol.envelope import Key
from node.protocol.fields import Blob, digest_of, encode
from node.protocol.findings import Check, Finding
from node.protocol.pool import Invite, Submission
from node.protocol.run import Source
from node.protocol.tasks import Index, Page, Task
from sim.cheats.workers import PlantedAnswer
from tests.support.in_process import InProcessCommands, child_in_process
from tests.support.weights import read_files


@pytest.fixture
def accuse(loopback, tiny, tmp_path):
    """Writes the owner's evidence against a worker with this generator."""

    async def write(generator, grader="number", grader_version=UNSET, **changes):
        page = encode(Page((Task((1, 2, 3, 4, 5), "1"),)))
        index = encode(Index(((0, Blob.of(page)),)))
        sources = (Source(grader, 1, 1, Blob.of(index)),)
        loopback.define(replace(tiny.recipe, sources=sources, grader_version=grader_version))
        owner = await loopback.owner()
        worker = Key()
        for blob in (page, index):
            owner.swarm.store.put(blob)
        manifest = await owner.publish(read_files(tiny.folder), 0)
        invite = Invite(worker.public, "0" * 64, (grader,), False)
        run = loopback.run
        work = await Assignments(run.digest, run.body.recipe, owner.swarm.blobs.get).of(
            invite, 0, [0]
        )
        parquet = tiny.file_from(generator, work)
        sent = worker.sign(
            Submission(0, manifest.digest, 0, 1, digest_of(parquet), (grader,)), run.digest
        )
        accusation = loopback.sign(
            Accusation(worker.public, "x", sent.digest, invite, PROFILES["fp32"])
        )
        evidence = Evidence(run.raw, accusation.raw, manifest.raw, sent.raw, parquet, (page, index))
        (tmp_path / "slash").write_bytes(encode(replace(evidence, **changes)))

    return write


@pytest.fixture
def called(tmp_path, monkeypatch):
    """A command has an event loop of its own, so these are called in a thread."""
    monkeypatch.setattr("node.cli.proof.Child", child_in_process)
    return InProcessCommands(tmp_path)


async def mistake(called, *arguments):
    return await asyncio.to_thread(called.mistake, "node", "verify", "slash", *arguments)


async def test_a_replay_confirms_fraud_given_the_right_checkpoint(accuse, commands, called, tiny):
    await accuse(tiny.as_a(PlantedAnswer))
    result = commands.run("node", "verify", "slash", "--model", tiny.folder, "--json")
    finding, summary = map(json.loads, result.stdout.splitlines())
    assert (result.returncode, finding["check"], summary["outcome"]) == (0, "sampling", "fraud")

    other = shutil.copytree(tiny.folder, commands.folder / "other")
    (other / "model.safetensors").write_bytes(b"other")
    assert "model.safetensors is" in await mistake(called, "--model", other)
    assert "pass --model with a copy" in await mistake(called)


async def test_a_replay_clears_a_worker_that_the_owner_wronged(accuse, called, tiny):
    await accuse(tiny.compute.generator)
    result = await asyncio.to_thread(called.run, "node", "verify", "slash", "--model", tiny.folder)
    assert result.returncode == 1
    assert result.stdout.endswith("The replay finds: accepted.\n")


@pytest.mark.parametrize(
    ("grader", "version", "check", "judgement"),
    [
        ("math", UNSET, "reward", "inconclusive"),
        ("math", UNSET, "sampling", "fraud"),
        ("math", 2, "reward", "fraud"),
        ("number", UNSET, "reward", "fraud"),
    ],
)
async def test_a_reward_of_a_grader_that_is_gone_proves_nothing(
    accuse, tiny, tmp_path, grader, version, check, judgement
):
    await accuse(tiny.compute.generator, grader, version)
    (item,) = await open_evidence(tmp_path / "slash")
    assert item.of_the_accused([Finding("fraud", Check(check))])[0].judgement == judgement


@pytest.mark.parametrize("change", [{"parquet": b"swapped"}, {"tasks": ()}, {"accusation": b""}])
async def test_evidence_that_was_tampered_with_is_refused(accuse, called, tiny, change):
    await accuse(tiny.compute.generator, **change)
    assert "not valid evidence" in await mistake(called)
