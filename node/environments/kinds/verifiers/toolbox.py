"""A task's tool sets, each behind an MCP server that is called without a socket."""

from typing import Any, Self

from mcp.server.mcpserver import MCPServer

from node.environments.env import Row
from node.environments.kinds.tools import refuse_unknown
from node.environments.tool_calls import ToolCall


def toolsets_of(env: Any) -> list[Any]:
    taskset = env.taskset
    return [*taskset.task_type().toolsets(taskset.config.task), *taskset.toolsets(taskset.config)]


class Toolbox:
    """The tools of one episode, with their JSON `schemas`."""

    def __init__(self) -> None:
        self.schemas: list[Row] = []
        self._tools: dict[str, tuple[Any, str]] = {}

    @classmethod
    async def open(cls, env: Any, trace: Any = None) -> Self:
        """Without a `trace`, only its schemas can be used."""

        async def state() -> Any:
            return trace.state

        box = cls()
        for toolset in toolsets_of(env):
            toolset._pull_state = state  # It would ask a server for a copy.
            await toolset.setup()
            if trace:
                await toolset.setup_task(trace.task.data)
            server = MCPServer(log_level="CRITICAL")
            toolset.register(server)
            for tool in await server.list_tools():
                name = "_".join(filter(None, (toolset.server_name, tool.name)))
                box._tools[name] = (server, tool.name)
                schema = {"name": name, "description": tool.description or ""}
                schema["parameters"] = tool.input_schema
                box.schemas.append({"type": "function", "function": schema})
        return box

    async def call(self, call: ToolCall) -> str:
        refuse_unknown(call, self._tools)
        server, name = self._tools[call.name]
        result = await server.call_tool(name, call.arguments)
        return "\n".join(block.text for block in result.content)
