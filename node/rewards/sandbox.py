"""Python under bubblewrap: no network, no home, one process, and limits on all that it can use.

It sees the system's libraries, the interpreter's standard library and NumPy, all read-only, and a
small /tmp. A job may name more `folders` to be seen.
"""

import importlib.util
import json
import os
import re
import select
import shutil
import signal
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, cast

from node.protocol.fields import GiB, MiB
from node.rewards import inside
from node.rewards.meter import Meter
from node.rewards.scores import RewardFailed
from node.rewards.seccomp import seccomp_program

MAX_OUTPUT = 16 * MiB
_MEMORY = 1 * GiB
_SCRATCH = 16 * MiB
_PACKAGES = "/packages"
_SYSTEM = ("/usr/lib", "/usr/lib64", "/usr/local/lib", "/lib", "/lib64", "/etc/ld.so.cache")
# An older one cannot limit /tmp. Without /tmp, a program could earn other rewards than elsewhere.
_OLDEST = (0, 8)
_HOW = (
    "install it with 'apt install bubblewrap' or your system's equivalent, or from conda-forge "
    "where that is older than 0.8, as on Ubuntu 22.04"
)
_SETTINGS = Path("/proc/sys")
_COUNTERS = Path("/proc/vmstat")
# The kernel's settings that forbid user namespaces: each with its value then, and the remedy.
_FORBIDDING = {
    "kernel.apparmor_restrict_unprivileged_userns": (
        "1",
        "as root, copy deploy/bwrap.apparmor to /etc/apparmor.d/ and 'systemctl reload apparmor'",
    ),
    "kernel.unprivileged_userns_clone": ("0", "as root, set it to 1 with sysctl"),
    "user.max_user_namespaces": ("0", "as root, raise it with sysctl"),
}

Stream = IO[bytes] | int


@dataclass(frozen=True)
class Sandbox:
    """A running sandbox.

    bubblewrap writes to `status`. `memory_kills` is the kernel's count when it began.
    """

    process: "subprocess.Popen[bytes]"
    status: IO[bytes]
    memory_kills: int

    def succeeds(self, meter: Meter, *partners: "Sandbox") -> bool:
        """Waits for its end. Raises `OutOfTime`, or `RewardFailed` if the machine failed it."""
        if meter.wait([each.process for each in (self, *partners)]) == 0:
            return True
        for each in (self, *partners):
            if each._has_ended() and (fault := each._fault_of_the_machine()):
                raise RewardFailed(f"the sandbox {fault}")
        return False

    def _has_ended(self) -> bool:
        """Its pipe closes a moment before it can be waited for."""
        if pipe := self.process.stdout:
            hang_up = select.poll()
            hang_up.register(pipe, select.POLLHUP)
            if hang_up.poll(0):
                self.process.wait()
        return self.process.poll() is not None

    def _fault_of_the_machine(self) -> str | None:
        """The code can choose its exit status, but can reach neither of these two signs."""
        self.status.seek(0)
        if b'"exit-code"' not in self.status.read():
            return f"could not be started, or was ended from outside ({self.process.returncode})"
        if self.process.returncode == 128 + signal.SIGKILL and _memory_kills() > self.memory_kills:
            return "was killed, as this machine lacked memory"
        return None


@contextmanager
def sandboxed(
    job: dict[str, object], stdin: Stream, stdout: Stream, stderr: Stream = subprocess.DEVNULL
) -> Iterator[Sandbox]:
    """Run `node.rewards.inside` on this job. Nothing of it outlives the block."""
    limits = {"memory": _MEMORY, "output": MAX_OUTPUT}
    with ExitStack() as stack:

        def descriptor(data: bytes) -> int:
            return stack.enter_context(_holding(data)).fileno()

        rules = descriptor(seccomp_program() or b"")
        task = descriptor(json.dumps(job | limits).encode())
        status = stack.enter_context(_holding())
        memory_kills = _memory_kills()
        command = [
            *("bwrap", "--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL"),
            *("--uid", "65534", "--gid", "65534", "--die-with-parent", "--new-session"),
            *("--hostname", "sandbox", "--seccomp", str(rules), *_mounts(), *_numpy()),
            *("--json-status-fd", str(status.fileno())),
            *("--size", str(_SCRATCH), "--tmpfs", "/tmp", "--chdir", "/tmp"),
            *_read_only(cast(list[str], job.get("folders", []))),
            *("--ro-bind-data", str(task), "/job.json", "--remount-ro", "/"),
            *(_interpreter(), "-S", "-s", "-P", "-B", "-m", inside.__name__),
        ]
        # The same program must give the same result on the worker and on the validator.
        environment = {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "MALLOC_ARENA_MAX": "1"}
        environment |= {"PYTHONPATH": _PACKAGES, "OPENBLAS_NUM_THREADS": "1"}
        try:
            process = subprocess.Popen(
                command,
                executable=shutil.which("bwrap"),
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                env=environment,
                pass_fds=(rules, task, status.fileno()),
            )
        except OSError as error:
            raise RewardFailed(f"the sandbox could not be started: {error}") from error
        with process:
            try:
                yield Sandbox(process, status, memory_kills)
            finally:
                process.kill()


def output_of(job: dict[str, object], given: str, meter: Meter) -> str | None:
    """What the job wrote, or None if it failed. Raises as `Sandbox.succeeds` does."""
    with _holding(given.encode()) as stdin, _holding() as stdout:
        with sandboxed(job, stdin, stdout) as sandbox:
            if not sandbox.succeeds(meter):
                return None
        stdout.seek(0)
        return stdout.read(MAX_OUTPUT).decode(errors="replace")


@contextmanager
def _holding(data: bytes = b"") -> Iterator[IO[bytes]]:
    """A file in memory. It never blocks, the size limit applies to it, and no full disk does."""
    with open(os.memfd_create("sandbox"), "w+b") as file:
        file.write(data)
        file.seek(0)
        yield file


def _memory_kills() -> int:
    with suppress(OSError):
        if found := re.search(r"(?m)^oom_kill (\d+)", _COUNTERS.read_text()):
            return int(found[1])
    return 0


@cache
def sandbox_problem() -> str | None:
    """Why code cannot be run here, and what to do about it; None if it can."""
    if sys.platform != "linux" or seccomp_program() is None:
        return "the sandbox needs Linux on x86_64 or aarch64"
    if not shutil.which("bwrap"):
        return f"the sandbox needs bubblewrap; {_HOW}"
    job: dict[str, object] = {"mode": "script", "code": ["print(math.isqrt(49))"]}
    with sandboxed(job, subprocess.DEVNULL, subprocess.PIPE, subprocess.STDOUT) as sandbox:
        output = sandbox.process.communicate()[0].decode(errors="replace").strip()
    if output == "7":
        return None
    return _too_old() or f"bubblewrap does not work here ({output[-200:]}); {_why_forbidden()}"


def _too_old() -> str | None:
    said = subprocess.run(["bwrap", "--version"], capture_output=True, text=True).stdout
    found = re.search(r"(\d+)\.(\d+)", said)
    if found and (int(found[1]), int(found[2])) < _OLDEST:
        return f"{shutil.which('bwrap')} is bubblewrap {found[0]}, which is too old; {_HOW}"
    return None


def _why_forbidden() -> str:
    for name, (value, remedy) in _FORBIDDING.items():
        with suppress(OSError):
            if _SETTINGS.joinpath(*name.split(".")).read_text().strip() == value:
                return f"it needs user namespaces, and {name} is {value}; {remedy}"
    return "it needs unprivileged user namespaces, which containers often forbid"


def _interpreter() -> str:
    return os.path.realpath(sys.executable)


def _read_only(paths: list[str]) -> list[str]:
    return [word for path in dict.fromkeys(paths) for word in ("--ro-bind-try", path, path)]


@cache
def _mounts() -> list[str]:
    # Not the whole prefix of the interpreter, which may be the user's ~/.local.
    standard = Path(sysconfig.get_path("stdlib"))
    libraries = [str(path) for path in standard.parent.glob("*.so*")]
    devices = ("/dev/null", "/dev/zero", "/dev/urandom")
    paths = [*_SYSTEM, _interpreter(), str(standard)]
    paths += [each for each in libraries if not each.startswith(_SYSTEM)]
    return [
        *_read_only(paths),
        *(word for path in devices for word in ("--dev-bind", path, path)),
        *("--ro-bind", inside.__path__[0], f"{_PACKAGES}/{inside.__name__.replace('.', '/')}"),
    ]


@cache
def _numpy() -> list[str]:
    """Its wheel keeps its own libraries in a second folder."""
    spec = importlib.util.find_spec("numpy")
    assert spec
    assert spec.origin
    site = Path(spec.origin).parents[1]
    binds = [("--ro-bind-try", f"{site}/{n}", f"{_PACKAGES}/{n}") for n in ("numpy", "numpy.libs")]
    return [word for bind in binds for word in bind]
