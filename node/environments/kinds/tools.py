"""Calls tools as TRL does. Whatever a tool raises becomes the call's result."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from node.environments.env import EnvResponse, awaited
from node.environments.tool_calls import ToolCall
from node.rewards.scores import RewardFailed

Tools = Mapping[str, Callable[..., Any]]


def call_tools(tools: Tools, calls: list[ToolCall]) -> EnvResponse:
    texts = []
    errors = 0
    for call in calls:
        try:
            texts.append(str(awaited(_call(tools, call))))
        except RewardFailed:  # The machine failed the sandbox, which the model must not learn from.
            raise
        except Exception as error:  # A user's code may raise anything.
            texts.append(error_text(error))
            errors += 1
    return EnvResponse(tuple(texts), are_results=True, errors=errors)


def error_text(error: Exception) -> str:
    return str({"error": str(error)})


def refuse_unknown(call: ToolCall, tools: Mapping[str, object]) -> None:
    if call.fault or call.name not in tools:
        raise ValueError(call.fault or f"Tool {call.name} not found.")


def _call(tools: Tools, call: ToolCall) -> Any:
    refuse_unknown(call, tools)
    tool = tools[call.name]
    # Python's own message for this differs between its versions.
    inspect.signature(tool).bind(**call.arguments)
    return tool(**call.arguments)
