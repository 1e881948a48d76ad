"""The daemons of a simulated swarm. Each has its own home, key, ports and log."""

import asyncio
import json
import os
import signal
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from node.errors import UserError
from node.protocol.fields import MiB
from node.runtime.child import ChildFailed
from sim.cheats.confessions import HOME_VARIABLE, SPEED_VARIABLE
from trainer.config import INIT_VARIABLE

_GRACE_SECONDS = 8.0


@dataclass(frozen=True)
class Daemon:
    """One process of the swarm, with its home and its log."""

    name: str
    home: Path
    log: Path
    process: asyncio.subprocess.Process

    async def read(self) -> dict[str, Any]:
        """Its next line of JSON."""
        assert self.process.stdout
        if line := await self.process.stdout.readline():
            return dict(json.loads(line))
        await self.process.wait()
        raise self.failure()

    async def crash(self) -> None:
        self.send(signal.SIGKILL)
        await self.process.wait()

    def send(self, number: int) -> None:
        """Sends a signal to the daemon and all its children."""
        if self.process.returncode is None:
            os.killpg(self.process.pid, number)

    def failure(self) -> Exception:
        code = self.process.returncode
        last = (self.log.read_text(errors="replace").splitlines() or [""])[-1]
        if code == 2:
            return UserError(last.removeprefix("error: "))
        return ChildFailed(f"{self.name} exited with {code} ({last}); see {self.log}")


class Processes:
    """Starts the daemons of a swarm, and stops them all."""

    def __init__(self, folder: Path, threads: int) -> None:
        self.daemons: dict[str, Daemon] = {}
        self._folder = folder
        self._environment = {"OMP_NUM_THREADS": str(threads)} | dict(os.environ)

    def home(self, name: str) -> Path:
        return self._folder / "homes" / name

    async def start(
        self,
        name: str,
        package: str,
        *arguments: str,
        behaviour: str = "honest",
        speed: float | None = None,
        ranks: int = 1,
        port: int = 0,
    ) -> Daemon:
        home = self.home(name)
        log = self._folder / "logs" / f"{name}.log"
        log.parent.mkdir(exist_ok=True)
        launcher: list[str] = []
        environment = self._environment | {HOME_VARIABLE: str(home)}
        if speed:
            environment[SPEED_VARIABLE] = str(speed)
        if ranks > 1:
            launcher, settings = torchrun(ranks, Path(tempfile.mkdtemp(dir=log.parent.parent)))
            environment |= settings
        command = [sys.executable, "-P", *launcher, "-m", "sim.swarm.member", package, behaviour]
        command += arguments
        command += ["--home", str(home), "--listen", f"/ip4/127.0.0.1/tcp/{port}", "--json"]
        with log.open("ab" if name in self.daemons else "wb") as errors:
            process = await asyncio.create_subprocess_exec(
                *command,
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=errors,
                env=environment,
                limit=16 * MiB,
                start_new_session=True,  # One group holds the daemon and all its children.
            )
        self.daemons[name] = Daemon(name, home, log, process)
        return self.daemons[name]

    async def stop(self) -> None:
        processes = [daemon.process for daemon in self.daemons.values()]
        running = [process for process in processes if process.returncode is None]
        for process in running:
            with suppress(ProcessLookupError):
                process.terminate()
                os.killpg(process.pid, signal.SIGCONT)  # It may have been frozen.
        with suppress(TimeoutError):
            async with asyncio.timeout(_GRACE_SECONDS):
                await asyncio.gather(*(p.wait() for p in running))
        for process in running:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                await process.wait()


@asynccontextmanager
async def open_processes(folder: Path, threads: int) -> AsyncIterator[Processes]:
    processes = Processes(folder, threads)
    try:
        yield processes
    finally:
        await processes.stop()


def torchrun(ranks: int, folder: Path) -> tuple[list[str], dict[str, str]]:
    """Python's arguments and environment for ranks that meet in `folder`, and only on loopback."""
    arguments = [
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        "--local-addr=127.0.0.1",
        "--rdzv-backend=c10d",
        "--rdzv-conf=store_type=file",
        f"--rdzv-endpoint={folder}/agent",
    ]
    return arguments, {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        INIT_VARIABLE: f"file://{folder}/ranks",
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "3600",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    }


def memory_in_use() -> int:
    """Summed PSS of this process and all below it; RSS where the system has no PSS."""
    total = 0
    own = psutil.Process()
    for process in [own, *own.children(recursive=True)]:
        with suppress(psutil.Error):
            memory = process.memory_full_info()
            total += getattr(memory, "pss", memory.rss)
    return total
