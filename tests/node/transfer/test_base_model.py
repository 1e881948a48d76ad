"""A late joiner that has the base model, and an owner that makes cumulative deltas for it."""

import asyncio
import json
import logging

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import save

from node.model.download import find_model
from node.protocol.envelope import RunKey
from node.protocol.fields import digest_of
from node.transfer import integrity, local_model
from node.transfer.layout import Tensor
from node.transfer.local_model import BaseModelOptions
from node.transfer.local_tensors import LocalTensors
from tests.support.network import RECIPE
from tests.support.waiting import eventually
from tests.support.weights import checkpoint, write_files
from trainer.publishing.base_model import BaseOffer
from trainer.publishing.cumulative import CumulativeDeltas

SHAPES = {
    "model.embed": (1200, 1000),
    "model.norm": (64,),
    "model.up": (1100, 1000),
    "model.b": (9,),
}
REVISION = "ab" * 20


def tensors(step, dtype=torch.bfloat16):
    """Each step moves a few weights at random, so that many steps cost little more than one."""
    generator = torch.Generator().manual_seed(0)
    made = {name: 0.1 * torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}
    if step:
        generator.manual_seed(step)
        for each in made.values():
            each.mul_(1 + 0.01 * (torch.rand(each.shape, generator=generator) < 0.02))
    return {name: each.to(dtype) for name, each in made.items()}


def policy(step):
    return {"config.json": b"{}", "tokenizer.json": b"[]", "model.safetensors": save(tensors(step))}


def on_the_hub(folder, weights=None):
    """In fp32, in two files, and without the outer module's name."""
    weights = {name[6:]: each for name, each in (weights or tensors(0, torch.float32)).items()}
    places = {name: f"part-{n % 2}.safetensors" for n, name in enumerate(weights)}
    files = {f: save({n: weights[n] for n in places if places[n] == f}) for f in places.values()}
    files["model.safetensors.index.json"] = json.dumps({"weight_map": places}).encode()
    return write_files(folder, files)


class Run:
    def __init__(self, loopback, owner):
        self.loopback, self.owner = loopback, owner
        owner.publisher = loopback.publisher_of(owner, offer=BaseOffer(REVISION, True))
        self.cumulative_deltas = CumulativeDeltas(
            RunKey(loopback.key, loopback.run.digest),
            owner.swarm,
            owner.publisher.base_history,
            owner.checkpoints,
            owner.publisher.announce,
        )

    async def train(self, steps):
        for step in range(steps + 1):
            files = policy(step)
            await self.owner.checkpoints.make_room(sum(map(len, files.values())))
            self.newest = await self.owner.publish(files, step)
            await self.cumulative_deltas.make_if_due(self.newest)

    async def join(self, folder=None):
        return (await self.loopback.node(base=BaseModelOptions(folder))).meets(self.owner)


@pytest.fixture
async def run(loopback):
    pins = {"config": digest_of(b"{}"), "tokenizer": digest_of(b"[]"), "name": "maker/model"}
    loopback.define(replace(RECIPE, model=replace(RECIPE.model, **pins)))
    return Run(loopback, await loopback.owner())


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "models--maker--model" / "snapshots" / REVISION


async def test_policy_0_comes_from_the_hugging_face_cache_and_is_served_on(run, cache, loopback):
    await run.train(0)
    on_the_hub(cache)
    node = await run.join()
    assert await node.get(run.newest) == policy(0)
    assert node.client.received < 0.002 * run.newest.body.size
    assert await (await loopback.node()).meets(node).get(run.newest) == policy(0)


async def test_long_after_the_snapshot_has_moved_a_joiner_needs_one_delta_and_a_few(run, tmp_path):
    await run.train(40)
    head, size = run.owner.swarm.heads.current, run.newest.body.size
    assert head.snapshot.step > 16
    assert len(run.owner.swarm.catalog.cumulative_deltas) <= 4
    node = await run.join(on_the_hub(tmp_path / "mine"))
    assert await node.get(run.newest) == policy(40)
    assert node.client.received < 0.06 * size

    worker = await run.join(tmp_path / "mine")
    keeping_up = asyncio.create_task(worker.checkpoints.keep_up())
    await eventually(lambda: worker.checkpoints.newest_held() == 40)
    assert await worker.get(run.owner.publisher.versions[-5]) == policy(36)
    keeping_up.cancel()
    assert worker.client.received < 0.15 * size


async def test_an_owner_that_restarts_still_offers_its_cumulative_deltas(run, loopback, tmp_path):
    await run.train(22)
    versions, before = run.owner.publisher.versions, run.owner.swarm.heads.current.base_model
    again = Run(loopback, await loopback.node("trainer", key=loopback.key))
    assert again.owner.publisher.resume([each.digest for each in versions])
    await again.owner.keep_up()
    assert again.owner.swarm.heads.current.base_model == before
    node = await again.join(on_the_hub(tmp_path / "mine"))
    assert await node.get(run.newest) == policy(22)
    assert node.client.received < 0.1 * run.newest.body.size


async def test_a_copy_that_differs_is_noticed_and_only_that_shard_is_fetched(run, tmp_path, caplog):
    await run.train(22)
    weights = tensors(0, torch.float32)
    weights["model.up"][-1, -1] = 7
    folder = on_the_hub(tmp_path / "mine", weights)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    node = await run.join(folder)
    with caplog.at_level(logging.INFO):
        assert await node.get(run.newest) == policy(22)
    assert "the other 0.1 MB differ there" in caplog.text
    assert node.client.received < 0.12 * run.newest.body.size
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize("fault", ["another model", "cut short", "no header", "a file missing"])
async def test_a_useless_copy_costs_nothing_but_the_download(run, tmp_path, caplog, fault):
    await run.train(2)
    other = {name: -each for name, each in tensors(0).items()}
    folder = on_the_hub(tmp_path / "mine", other if fault == "another model" else None)
    for path in folder.glob("*.safetensors") if fault != "another model" else ():
        path.write_bytes(path.read_bytes()[:1000] if fault == "cut short" else b"\xff" * 20)
    if fault == "a file missing":
        (folder / "part-0.safetensors").unlink()
    assert await (await run.join(folder)).get(run.newest) == policy(2)
    assert str(folder) in caplog.text


async def test_an_owner_short_of_disk_gives_up_policy_0_and_trains_on(loopback):
    size = sum(map(len, policy(0).values()))
    owner = await loopback.owner(disk=int(3.6 * size))
    run = Run(loopback, owner)
    await run.train(24)
    assert owner.swarm.heads.current.base_model.manifest is None
    assert await (await loopback.node()).meets(owner).get(run.newest) == policy(24)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_weights_are_rounded_as_torch_rounds_them(tmp_path, dtype):
    bits = torch.arange(0, 0x7F800000, 0x8000 * 3).int()  # Every other one is a tie.
    values = torch.cat([bits, bits + 1]).view(torch.float32).to(dtype)
    values = torch.cat([values, -values])
    local = LocalTensors(write_files(tmp_path / "m", {"model.safetensors": save({"w": values})}))
    wanted = Tensor("w", "BF16", str([len(values)]), 0, 2 * len(values))
    expected = values.bfloat16().view(torch.uint8).numpy().tobytes()
    assert local.stretch([wanted], 0, wanted.size) == expected
    assert local.stretch([wanted], 5000, 8000) == expected[5000:13000]
    assert local.stretch([wanted], 5000, 2) is None


@pytest.mark.parametrize("name", ["../../etc", "/etc", "", "a/b/c", "maker/model\0"])
def test_an_owners_name_for_its_model_is_never_a_path(name, cache):
    on_the_hub(cache)
    assert local_model.in_cache(name, REVISION) is None
    assert local_model.in_cache("maker/model", REVISION) == cache


async def test_weights_are_hashed_once_whether_fetched_or_rebuilt(loopback, monkeypatch):
    owner, hashed = await loopback.owner(), []
    manifests = [await owner.publish(checkpoint(step, 9_000_000), step) for step in range(2)]
    real = integrity.hash_file
    monkeypatch.setattr(integrity, "hash_file", lambda path: hashed.append(path.name) or real(path))
    node = (await loopback.node()).meets(owner)
    for step, manifest in enumerate(manifests):
        assert await node.get(manifest) == checkpoint(step, 9_000_000)
    assert hashed == ["config.json"] * 2


@pytest.mark.slow
def test_a_download_from_hugging_face_is_pinned_and_bounded(monkeypatch, caplog):
    monkeypatch.undo()  # The machine's own cache saves the download.
    folder = find_model(name := "HuggingFaceTB/SmolLM2-135M-Instruct")
    assert local_model.download(name, revision := folder.name, 10**6) is None
    assert "far more than the run's model" in caplog.text
    assert local_model.download(name, revision, 10**9) == folder
