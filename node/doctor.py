"""`intellect-node doctor`: what this machine can do, and how to get what it lacks."""

from node.command import JsonOption, emit, has_compute
from node.engines.choice import choose_engine, installed_vllm
from node.errors import UserError
from node.hardware import detect_hardware
from node.protocol.fields import GiB
from node.rewards.plugins import REWARD_GROUP, find_plugins
from node.rewards.sandbox import sandbox_problem


def doctor(as_json: JsonOption = False) -> None:
    """Check this machine: its hardware, its engine, and the sandbox for code tasks."""
    hardware = detect_hardware()
    gpu = f"{hardware.gpu} with {hardware.gpu_memory / GiB:.0f} GiB" if hardware.gpu else "no GPU"
    problem = sandbox_problem()
    plugins = [each.label for each in find_plugins(REWARD_GROUP, []).values()]
    findings = {
        "hardware": (True, f"{hardware.cores} cores, {hardware.memory / GiB:.0f} GiB, {gpu}"),
        "engine": _engine(),
        "sandbox": (not problem, problem or "works; pass --allow-code to take code tasks"),
        "plug-ins": (True, ", ".join(plugins) or "none installed"),
    }
    for name, (ok, detail) in findings.items():
        emit(
            as_json,
            f"{name:<10}{'ok' if ok else 'no':<4}{detail}",
            check=name,
            ok=ok,
            detail=detail,
        )


def _engine() -> tuple[bool, str]:
    if not has_compute():
        return False, "it can only relay; to generate, install intellect-node[compute]"
    try:
        return True, choose_engine("auto", 1, detect_hardware(), installed_vllm()).name
    except UserError as error:
        return False, str(error)
