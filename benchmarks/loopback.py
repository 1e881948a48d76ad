"""A run that the real commands start on loopback. By default it is small, and never ends."""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from node.dht import entries
from node.dht.client import open_dht
from node.net.peers import Peer
from node.protocol.envelope import Key, verify
from node.protocol.peer import NodeRecord
from node.runtime.addresses import Endpoint

CONFIG = """
model = "tiny"
steps = 1000000
tasks = { source = "tiny", held_out = 20 }
sampling = { group_size = 8, max_tokens = 1 }
training = { groups_per_step = 4, learning_rate = 1e-5 }
"""


class LoopbackRun:
    """The daemons of a run, each with its home, its output and its log in `folder`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.daemons: dict[str, psutil.Popen] = {}
        self.joining: tuple[str, ...] = ()

    def start(self, name: str, package: str, *arguments: str) -> dict:
        """Starts a daemon, and returns its ready line. `package` may also name a benchmark."""
        places = ("--home", name, "--listen", "/ip4/127.0.0.1/tcp/0", "--json")
        command = [sys.executable, "-m", package, "start", *arguments, *places, *self.joining]
        output = self.folder / f"{name}.out"
        with output.open("w") as out, (self.folder / f"{name}.log").open("w") as log:
            self.daemons[name] = psutil.Popen(
                command, cwd=self.folder, env=_environment(), stdout=out, stderr=log
            )
        while "\n" not in output.read_text():
            try:
                self.daemons[name].wait(0.2)
            except psutil.TimeoutExpired:
                continue
            raise RuntimeError((self.folder / f"{name}.log").read_text())
        return json.loads(output.read_text().partition("\n")[0])

    async def find_trainer(self) -> Peer:
        async with open_dht(Key(), Endpoint("127.0.0.1", 0)) as dht:
            await dht.join([self.joining[1]])
            while not (owners := await dht.providers(entries.RUNS_TOPIC)):
                await asyncio.sleep(1)
            record = await dht.get(entries.node_key(owners[0]))
        assert record, "the trainer has no record in the DHT"
        return Peer(verify(record, NodeRecord))

    def command(self, *arguments: str) -> str:
        line = [sys.executable, "-m", *arguments]
        return subprocess.run(
            line, cwd=self.folder, check=True, capture_output=True, text=True
        ).stdout


def _environment() -> dict[str, str]:
    """With which `python -m` finds the project and the benchmarks from any folder."""
    here = Path(__file__).absolute().parent
    paths = (str(here), str(here.parent), os.environ.get("PYTHONPATH"))
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


@contextmanager
def open_run(config: str = CONFIG) -> Iterator[tuple[LoopbackRun, dict]]:
    """A run with a bootstrap and a trainer, and the trainer's ready line."""
    with tempfile.TemporaryDirectory() as folder:
        run = LoopbackRun(Path(folder))
        try:
            (run.folder / "run.toml").write_text(f"pool.public = true\n{config}")
            run.joining = ("--bootstrap", run.start("bootstrap", "bootstrap")["address"])
            yield run, run.start("trainer", "trainer", "run.toml")
        finally:
            for daemon in run.daemons.values():
                if daemon.poll() is None:
                    daemon.kill()
                    daemon.wait()
