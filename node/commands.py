"""Every command that we print. Each is whole, so that it works as printed and from any folder.

A message puts one between backticks, since a command may have quotes of its own.
"""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass
class Invocation:
    """What the user gave this process, and a further command would need too. Paths are absolute."""

    #: Empty for the default home.
    home: str = ""
    #: Empty for a caller in Python, whose config and functions no other command can have.
    config: str = ""
    #: The flags `--plugin` and `--allow-code`.
    code: Sequence[str] = ()
    #: The other flags of the trainer's start. None if we could not repeat it, as under torchrun.
    flags: Sequence[str] | None = None
    #: False for a caller in Python that has let no friends in, so that no ticket would work.
    is_open: bool = True


invocation = Invocation()


def _line(program: str, *words: str, home: str = "") -> str:
    return shlex.join([f"intellect-{program}", *words, *(("--home", home) if home else ())])


def _to_trainer(*words: str) -> str:
    return _line("trainer", *words, home=invocation.home)


def start_run(config: str) -> str:
    return _line("trainer", "start", config, "--local", "1")


def start_again(*more: str) -> str:
    """The start that resumes this run. It is empty if only the user knows how the run began."""
    if not invocation.config or invocation.flags is None:
        return ""
    return _to_trainer("start", invocation.config, *invocation.code, *invocation.flags, *more)


def try_config() -> str:
    """It is empty if there is no config to try."""
    return _line("trainer", "try", invocation.config, *invocation.code) if invocation.config else ""


def invite(certify: bool = False) -> str:
    return _to_trainer("invite", "--certify") if certify else _to_trainer("invite")


def list_tickets(home: str) -> str:
    return _line("trainer", "tickets", home=home)


def list_nodes() -> str:
    return _to_trainer("nodes")


def resume_run() -> str:
    return _to_trainer("resume")


def certify(key: str) -> str:
    return _to_trainer("certify", key)


def widen(key: str) -> str:
    return _to_trainer("widen", key)


def show_rollouts(run: str) -> str:
    """`run` is the start of its id. `--step N` may be added."""
    return _to_trainer("rollouts", "--run", run)


def write_rollouts(run: str) -> str:
    return _to_trainer("rollouts", "--run", run, "--out", f"{run}.jsonl")


def join(*flags: str) -> str:
    return _line("node", "start", *flags)


def resume_node() -> str:
    return _line("node", "resume", home=invocation.home)


def measure_machine() -> str:
    return _line("node", "doctor", "--measure")


def verify(evidence: str, code: Sequence[str]) -> str:
    return _line("node", "verify", evidence, *code)


def start_bootstrap() -> str:
    return _line("bootstrap", "start")
