"""Downloads from a hub on loopback."""

import hashlib
import json
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest

from node.errors import UserError
from node.model import download

COMMIT = "a" * 40
SHARDS = {f"model-0000{n}-of-00002.safetensors": b"shard" for n in (1, 2)}
INDEX = json.dumps({"weight_map": {name: name for name in SHARDS}}).encode()
OTHERS = {"config.json": b"{}", "consolidated.safetensors": b"again"}
REPOSITORIES = {
    "sharded": OTHERS | SHARDS | {"model.safetensors.index.json": INDEX},
    "whole": OTHERS | {"model.safetensors": b"whole"},
    "unusual": {"config.json": b"{}", "weights.safetensors": b"only"},
    "gated": OTHERS,
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        name, *rest = self.path.partition("?")[0].partition("/maker/")[2].split("/")
        files = REPOSITORIES.get(name)
        status = 200
        headers = {}
        body = b""
        if files is None:
            status = 401
            headers = {"X-Error-Code": "RepoNotFound"}
        elif rest[:1] == ["tree"]:
            listed = [
                {"type": "file", "path": p, "size": len(d), "oid": tag(p)} for p, d in files.items()
            ]
            body = json.dumps(listed).encode()
        elif rest[:1] != ["resolve"]:
            siblings = [{"rfilename": each} for each in files]
            body = json.dumps({"id": f"maker/{name}", "sha": COMMIT, "siblings": siblings}).encode()
        elif name == "gated":
            status = 401
            headers = {"X-Error-Code": "GatedRepo"}
        else:
            headers = {"X-Repo-Commit": COMMIT, "ETag": tag(rest[-1])}
            body = files[rest[-1]]
        self.send_response(status)
        for header, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(header, value)
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


def tag(name):
    return hashlib.sha1(name.encode()).hexdigest()


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        local = {"endpoint": f"http://127.0.0.1:{server.server_port}", "cache_dir": tmp_path}
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        fetch = partial(huggingface_hub.snapshot_download, token=False, **local)
        monkeypatch.setattr(download, "snapshot_download", fetch)
        yield
        server.shutdown()


@pytest.mark.parametrize("name", ["sharded", "whole", "unusual"])
def test_weights_are_downloaded_in_one_format(name):
    files = {path.name for path in download.find_model(f"maker/{name}").iterdir()}
    assert files == REPOSITORIES[name].keys() - {"consolidated.safetensors"}


def test_no_weights_are_downloaded_for_a_tokenizer():
    assert not list(download.find_model("maker/sharded", with_weights=False).glob("*.safetensors"))


@pytest.mark.parametrize(
    ("name", "advice"),
    [("gated", "is gated; accept its terms at .*/maker/gated"), ("absent", "if it is private")],
)
def test_a_refusal_says_what_to_do(name, advice):
    with pytest.raises(UserError, match=f"{advice}.*hf auth login"):
        download.find_model(f"maker/{name}")
