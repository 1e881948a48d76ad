import random
import shutil

import pytest
import torch

from node.engines.interface import Request
from node.engines.torch.engine import TorchEngine
from node.engines.torch.fitting import StreamedEngine
from node.errors import UserError
from node.model.loading import build_model, empty_model
from node.model.memory import stream as streams
from node.model.memory.budget import MemoryBudget
from node.model.memory.footprint import Footprint, streamable
from node.model.memory.stream import Stream
from node.model.prefill import Sample, pack, prefill
from node.protocol.run import Sampling
from tests.support.models import ARCHITECTURES, random_model

CPU = torch.device("cpu")
LAYERS = 6
# Each is a pack by itself.
LENGTH = 600


class Fixed(MemoryBudget):
    """Has this much for the stream, whatever else the tests' process holds."""

    def __init__(self, total):
        super().__init__(CPU, None)
        self.total = total
        self.model = None

    def free(self):
        return self.total - held_by(self.model)


def held_by(model):
    weights = {each for stage in streamable(model) for each in stage.values()}
    return sum(each.nbytes for each in weights if each.is_contiguous())


def streamed(folder, total=0, precision="fp32"):
    budget = Fixed(total)
    budget.model = empty_model(folder, precision, CPU).requires_grad_(False)
    stream = Stream(budget.model, budget)
    stream.load(folder)
    return stream


def samples(count, length=LENGTH):
    rng = random.Random(0)
    return [Sample((n,), tuple(rng.choices(range(300), k=length))) for n in range(count)]


@torch.inference_mode()
def scores(model, some):
    return [(part.pack.numbers, part.scores(model, 1.0).tolist()) for part in prefill(model, some)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("llama")
    random_model("llama", path, num_hidden_layers=LAYERS)
    return path


@pytest.fixture
def footprint(folder, monkeypatch):
    """Logits are made few at a time, so that the layers are what takes the room."""
    monkeypatch.setattr("node.model.memory.footprint._SLICE_LOGITS", 3000)
    return Footprint.of(empty_model(folder, "fp32", torch.device("meta")), CPU)


@pytest.fixture
def reads(monkeypatch):
    """The layers that are read, in order."""
    found = []
    real = streams.load_weights

    def load_weights(model, folder, names):
        found.extend(int(name.split(".")[2]) for name in names if "down_proj" in name)
        real(model, folder, names)

    monkeypatch.setattr(streams, "load_weights", load_weights)
    return found


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_streamed_model_gives_the_whole_ones_very_results(architecture, tmp_path):
    random_model(architecture, tmp_path)
    whole = build_model(tmp_path, "fp32")
    stream = streamed(tmp_path)
    some = samples(3, 70)
    expected = [each.run(whole).hidden for each in pack(some, 0)]
    in_turns = [(0, lambda each=each: each.run(stream.model).hidden) for each in pack(some, 0)]
    stream._budget.total = 10**9
    assert all(map(torch.equal, stream.run(in_turns), expected))
    stream._budget.total = 0
    assert scores(stream.model, some) == scores(whole, some)
    requests = [Request((1, 2, 3), (4, 5))]
    sampling = Sampling(2, 6, 1.0)
    engines = StreamedEngine(stream, 10**8), TorchEngine(whole, packs=False)
    assert engines[0].generate(requests, sampling) == engines[1].generate(requests, sampling)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_so_does_one_in_half_precision_whose_head_is_its_embedding(precision, tmp_path):
    random_model("qwen3", tmp_path, tie_word_embeddings=True)
    some = samples(2, 40)
    expected = scores(build_model(tmp_path, precision), some)
    assert scores(streamed(tmp_path, precision=precision).model, some) == expected


@pytest.mark.parametrize(("at_once", "waves"), [(4, 1), (3, 2), (1, 4)])
def test_a_layer_is_read_once_for_all_the_packs_that_fit(folder, footprint, reads, at_once, waves):
    total = at_once * footprint.waiting(LENGTH) + footprint.stage(LENGTH, layers=2)
    model = streamed(folder, total).model
    some = samples(4)
    assert scores(model, some) == scores(build_model(folder, "fp32"), some)
    assert reads[:LAYERS] == list(range(LAYERS))
    assert waves * (LAYERS - 2) <= len(reads) <= waves * LAYERS


@pytest.mark.parametrize("layers", [1, 2])
def test_the_next_layer_is_read_meanwhile_only_if_it_fits(folder, footprint, layers):
    model = streamed(folder, footprint.streamed(LENGTH, layers) - footprint.kept).model
    seen = []
    for layer, following in zip(model.model.layers, model.model.layers[1:], strict=False):
        weight = following.mlp.down_proj.weight
        layer.register_forward_hook(
            lambda *_, weight=weight: seen.append((weight.is_contiguous(), held_by(model)))
        )
    scores(model, samples(1))
    assert seen == [(layers == 2, layers * footprint.layer)] * (LAYERS - 1)


def test_layers_that_there_is_room_for_are_not_read_for_each_token(folder, footprint, reads):
    stream = streamed(folder)
    stream.room = 4 * footprint.layer + 2 * footprint.end
    StreamedEngine(stream, 10**8).generate([Request((1,), (0,))], Sampling(1, 21, 1.0))
    assert LAYERS < len(reads) <= LAYERS + 20 * 3
    assert held_by(stream.model) <= stream.room


def test_another_policy_replaces_every_weight(folder, tmp_path):
    other = random_model("llama", tmp_path, seed=1, num_hidden_layers=LAYERS)
    other.model.norm.weight.data += 1
    other.save_pretrained(tmp_path)
    stream = streamed(folder, 10**9)
    some = samples(1, 20)
    stream.room = 10**9
    scores(stream.model, some)
    StreamedEngine(stream, 0).load(tmp_path)
    assert scores(stream.model, some) == scores(build_model(tmp_path, "fp32"), some)


def test_a_failed_read_is_reported_and_leaves_no_unread_weights(folder, tmp_path):
    stream = streamed(shutil.copytree(folder, tmp_path / "a"), 10**9)
    some = samples(2)
    stream.room = 10**9
    (tmp_path / "a").rename(tmp_path / "b")
    with pytest.raises(UserError, match="cannot read"):
        scores(stream.model, some)
    (tmp_path / "b").rename(tmp_path / "a")
    assert scores(stream.model, some) == scores(build_model(folder, "fp32"), some)
