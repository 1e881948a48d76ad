import pytest

from node.protocol.envelope import Key, verify
from node.protocol.manifest import Manifest
from tests.support.waiting import refused

HASH = "ab" * 32


class Unchecked(Manifest, frozen=True):
    def __post_init__(self):
        pass


def file(name="model.safetensors", size=10, count=1, patch=None):
    shard = {"digest": HASH, "size": size, "dtype": "U8", "patch": patch}
    return {"name": name, "sha256": HASH, "shards": [shard] * count}


def opened(*files):
    return verify(Key().sign(Unchecked(0, 0, None, files)).raw, Manifest).body


def test_a_plain_manifest_opens():
    manifest = opened(file(count=3), file("config.json"))
    assert (manifest.size, len(manifest.pieces("shards"))) == (40, 1)


@pytest.mark.parametrize(
    "name",
    [
        "../x.json",
        "/x.json",
        "a/b.json",
        "a\\b.json",
        ".x.json",
        "x.json\n",
        "",
        "x.bin",
        "x.pt",
        "x.py",
    ],
)
def test_a_name_that_leaves_the_folder_or_holds_code_is_refused(name):
    with refused("malformed"):
        opened(file(name))


@pytest.mark.parametrize(
    "files",
    [
        [file(size=1 << 40)],
        [file(size=0)],
        [file(size=64 << 20, count=70_000)],
        [file("a.json"), file("A.json")],
        [file("a.json", size=1), file("b.json", size=2)],
        [file(patch={"codec": "planes", "source": None, "blob": 0, "offset": 0, "size": 1})],
        [],
    ],
    ids=[
        "huge shard",
        "empty shard",
        "huge file",
        "same name",
        "two sizes",
        "no delta",
        "no files",
    ],
)
def test_absurd_manifests_are_refused(files):
    with refused("malformed"):
        opened(*files)
