"""The tool `python`, which runs the model's code in the sandbox. It has no reward of its own."""

import json
import re

from node.environments.env import Env, EnvFactory, EnvResponse, Row
from node.environments.kinds.tools import call_tools
from node.environments.replies import ModelReply
from node.protocol.episodes import PYTHON
from node.rewards.meter import Meter, OutOfTime
from node.rewards.sandbox import output_of

# A turn's `MAX_CALLS` calls must fit the default time limit of an environment.
_SECONDS = 6.0
_LONGEST_OUTPUT = 4000
_SCHEMA = {
    "name": PYTHON,
    "description": (
        "Runs a Python program, and returns what it prints and the value of its last line. "
        "NumPy is there. Nothing is kept between calls, and there is no network."
    ),
    "parameters": {
        "type": "object",
        "properties": {"code": {"type": "string", "description": "The program."}},
        "required": ["code"],
    },
}


class PythonTool(EnvFactory, Env):
    """The tool `python`. It keeps nothing between calls, so all episodes share one."""

    has_reward = False
    speaks = False

    def new_env(self) -> Env:
        return self

    def tools(self) -> list[Row]:
        return [{"type": "function", "function": _SCHEMA}]

    def begin(self, seed: int, row: Row) -> str:
        return ""

    def answer(self, reply: ModelReply) -> EnvResponse | None:
        return call_tools({PYTHON: _run}, reply.calls) if reply.calls else None

    def reward(self) -> float:
        return 0.0


def _run(code: str) -> str:
    try:
        output = output_of({"runner": "tool", "code": str(code)}, "", Meter(_SECONDS))
    except OutOfTime:
        raise TimeoutError(f"The program ran for more than {_SECONDS:g} seconds.") from None
    try:
        printed, error = json.loads(output or "")
    except (ValueError, TypeError, RecursionError):
        raise RuntimeError("The program crashed.") from None
    if error:
        raise RuntimeError(_shown(f"{printed}{error}"))
    return _shown(str(printed).rstrip("\n"))


def _shown(text: str) -> str:
    """An object's address is another one on the validator."""
    text = re.sub(r"(?<= at 0x)[0-9a-f]+", "", text)
    half = _LONGEST_OUTPUT // 2
    return text if len(text) <= _LONGEST_OUTPUT else f"{text[:half]}\n[...]\n{text[-half:]}"
