"""Downloads from a hub on loopback."""

import json
from functools import partial

import huggingface_hub
import pytest

from node.errors import UserError
from node.model import download
from tests.support.hub import open_hub

SHARDS = {f"model-0000{n}-of-00002.safetensors": b"shard" for n in (1, 2)}
INDEX = json.dumps({"weight_map": {name: name for name in SHARDS}}).encode()
OTHERS = {"config.json": b"{}", "consolidated.safetensors": b"again"}
MANY = {f"model-{n:05}-of-00017.safetensors": bytes(1000) for n in range(1, 18)}
SIZED = json.dumps(
    {"metadata": {"total_size": 17_000}, "weight_map": {name: name for name in MANY}}
)
REPOSITORIES = {
    "large": OTHERS | MANY | {"model.safetensors.index.json": SIZED.encode()},
    "sharded": OTHERS | SHARDS | {"model.safetensors.index.json": INDEX},
    "whole": OTHERS | {"model.safetensors": b"whole"},
    "unusual": {"config.json": b"{}", "weights.safetensors": b"only"},
    "gated": OTHERS,
}


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with open_hub(REPOSITORIES) as server:
        local = {"endpoint": server.url, "cache_dir": tmp_path}
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        fetch = partial(huggingface_hub.snapshot_download, token=False, **local)
        monkeypatch.setattr(download, "snapshot_download", fetch)
        yield


@pytest.mark.parametrize("name", ["sharded", "whole", "unusual"])
def test_weights_are_downloaded_in_one_format(name):
    files = {path.name for path in download.find_model(f"maker/{name}").iterdir()}
    assert files == REPOSITORIES[name].keys() - {"consolidated.safetensors"}


def test_the_progress_of_many_files_has_their_whole_size_from_the_start(monkeypatch):
    download.find_model("maker/large", with_weights=False)
    reports = []
    monkeypatch.setattr(download, "report_bytes", lambda _, *sizes: reports.append(sizes))
    download.find_model("maker/large")
    assert ({total for _, total in reports}, max(reports)[0]) == ({17_000}, 17_000)


def test_no_weights_are_downloaded_for_a_tokenizer():
    assert not list(download.find_model("maker/sharded", with_weights=False).glob("*.safetensors"))


@pytest.mark.parametrize(
    ("name", "advice"),
    [("gated", "is gated; accept its terms at .*/maker/gated"), ("absent", "if it is private")],
)
def test_a_refusal_says_what_to_do(name, advice):
    with pytest.raises(UserError, match=f"{advice}.*hf auth login"):
        download.find_model(f"maker/{name}")
