"""`intellect-trainer publish` and `intellect-node fetch`, as real processes."""

import json
import os
import random
import subprocess
import sys

import pytest

from node.runtime.home import Home
from tests.support.commands import LOOPBACK
from tests.support.folders import CASES
from tests.support.waiting import wait_for
from tests.support.weights import checkpoint, read_files, write_files


class Published:
    """A publisher. Unless it must be able to leave, it is the way into the DHT too."""

    def __init__(self, commands, *options, may_leave=False):
        self.commands, self.options = commands, options
        self.out = commands.folder / "out"
        (commands.folder / "steps").mkdir()
        self._bootstrap = commands.bootstrap() if may_leave else ()
        self.start()

    def start(self):
        arguments = ("publish", "steps", *self._bootstrap, *self.options)
        self.process, ready = self.commands.start("publisher", "trainer", *arguments)
        self.run = ready["run"]
        self.joining = self._bootstrap or ("--bootstrap", ready["address"])

    def add(self, step, files, wait=True):
        (write_files(self.commands.folder / "steps" / f"step_{step}", files) / "stable").touch()
        if wait:
            assert json.loads(self.process.stdout.readline())["step"] == step

    def arguments(self, *options, home="home"):
        places = ("--out", "out", "--home", home, "--json")
        return ("node", "fetch", self.run, *places, *self.joining, *options)

    def fetch(self, *options, **home):
        result = self.commands.run(*self.arguments(*options, **home))
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)


def test_fetch_waits_for_its_step_follows_by_delta_and_loses_nothing(commands):
    swarm = Published(commands)
    waiting = commands.spawn("fetch", *swarm.arguments("--step", 10))
    wait_for(lambda: "waiting for step 10" in commands.log("fetch"))
    write_files(commands.folder / "steps" / "step_5", {"model.safetensors": b"half written"})
    swarm.add(10, checkpoint(0) | {"optimizer.pt": b"pickle"})
    assert (waiting.wait(), read_files(swarm.out)) == (0, checkpoint(0))

    swarm.add(20, checkpoint(1))
    result = swarm.fetch()
    assert (result["step"], read_files(swarm.out)) == (20, checkpoint(1))
    assert result["received"] < result["size"] / 50

    assert "never published; the nearest: 10 and 20" in commands.mistake(
        *swarm.arguments("--step", 15)
    )
    (swarm.out / "notes.txt").write_text("mine")
    assert "holds other files" in commands.mistake(*swarm.arguments())
    assert (swarm.out / "notes.txt").read_text() == "mine"


def test_a_relay_serves_on_when_the_owner_is_gone(commands):
    swarm = Published(commands, may_leave=True)
    swarm.add(0, checkpoint(0))
    swarm.add(1, checkpoint(1))
    commands.start("relay", "node", "start", "--role", "auto", *swarm.joining)
    blobs = [
        commands.folder / home / "runs" / swarm.run / "blobs" for home in ("relay", "publisher")
    ]
    wait_for(lambda: blobs[0].exists() and set(os.listdir(blobs[0])) == set(os.listdir(blobs[1])))
    swarm.process.kill()
    assert (swarm.fetch()["step"], read_files(swarm.out)) == (1, checkpoint(1))


@pytest.mark.slow
def test_kill_9_of_either_side_ends_in_a_whole_model(commands):
    swarm = Published(commands, "--max-upload", 40, may_leave=True)
    files = [checkpoint(step, 12_000_000) for step in range(2)]
    swarm.add(0, files[0])
    drafts = commands.folder / "home" / "runs" / swarm.run / "drafts"

    def stored():
        return sum(path.stat().st_blocks * 512 for path in drafts.glob("*/*"))

    rng = random.Random(0)
    for _ in range(2):
        enough = stored() + rng.randrange(2 << 20, 5 << 20)
        fetching = commands.spawn("fetch", *swarm.arguments())
        wait_for(lambda: stored() >= enough)  # noqa: B023
        fetching.kill()
        fetching.wait()
        assert not swarm.out.exists()

    run = swarm.run
    swarm.add(1, files[1], wait=False)
    wait_for((commands.folder / "publisher" / "scratch").exists, pause=0.001)
    swarm.process.kill()
    swarm.process.wait()
    swarm.start()
    assert swarm.run == run
    result = swarm.fetch("--step", 1)
    assert read_files(swarm.out) == files[1]
    assert result["received"] < 0.6 * result["size"]


def test_a_private_run_is_fetched_by_invited_keys_only(commands):
    with Home(commands.folder / "home") as home:
        swarm = Published(commands, "--invite", home.key.public)
    swarm.add(0, checkpoint(0, 100))
    stranger = commands.run(*swarm.arguments("--patience", 4, home="stranger"))
    assert stranger.returncode == 1
    assert "ask the run's owner to invite the key" in stranger.stderr.splitlines()[-1]
    assert not swarm.out.exists()
    assert swarm.fetch()["step"] == 0


@pytest.mark.slow
def test_a_disk_that_is_full_before_or_during_a_fetch_is_a_clear_error(commands):
    disk = commands.folder / "disk"
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=30m", "tmpfs", disk]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root")
    try:
        swarm = Published(commands, "--max-upload", 40)
        swarm.add(0, checkpoint(0, 12_000_000))
        for when in ("before", "during"):
            if when == "before":
                (disk / "filler").write_bytes(bytes(20 << 20))
            fetching = commands.spawn("fetch", *swarm.arguments(home="disk/home"))
            if when == "during":
                wait_for(lambda: list(disk.glob("home/runs/*/drafts/*/*")))
                (disk / "filler").write_bytes(bytes(20 << 20))
            assert fetching.wait() == 2
            assert "error: the disk of" in commands.log("fetch").splitlines()[-1]
            assert not swarm.out.exists()
            (disk / "filler").unlink()
        assert swarm.fetch(home="disk/home")["step"] == 0
    finally:
        commands.stop()
        subprocess.run(["umount", disk], check=True)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"pytorch_model.bin": b"pickle"}, "has no .safetensors file"),
        ({"model.safetensors": b"\x80\x04pickle"}, "is not a safetensors file"),
        ({"model.safetensors": checkpoint(0, 100)["model.safetensors"][:-1]}, "is cut short"),
        (read_files(CASES / "missing-shard"), "lacks model-00004-of-00004.safetensors, which"),
    ],
)
def test_publish_names_what_is_wrong_with_a_folder(commands, files, message):
    (write_files(commands.folder / "steps" / "step_0", files) / "stable").touch()
    arguments = ("publish", "steps", "--home", "home", "--listen", LOOPBACK)
    assert message in commands.mistake("trainer", *arguments)


def test_publish_and_fetch_import_no_compute_library():
    script = (
        "import sys, node.cli.app, node.daemon, node.roles.fetch\n"
        "import trainer.cli.app, trainer.publishing.folder\n"
        "print({'torch', 'transformers', 'pyarrow', 'safetensors', 'numba'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_a_fetch_with_the_first_step_at_hand_downloads_little(commands):
    swarm = Published(commands)
    for step in range(3):
        swarm.add(step, checkpoint(step))
    result = swarm.fetch("--base-model", "steps/step_0")
    assert (read_files(swarm.out), result["received"] < result["size"] / 20) == (
        checkpoint(2),
        True,
    )
    assert "takes a folder with .safetensors" in commands.mistake(
        *swarm.arguments("--base-model", "steps")
    )
