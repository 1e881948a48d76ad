"""A caller's tools as one file of source, which friends can read, and run on their machines."""

import ast
import dis
import inspect
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from importlib import import_module
from types import CodeType, FunctionType, ModuleType
from typing import Any

from intellect_node._errors import Error

Tool = Callable[..., Any]
#: The name of the list of tools in such a file, and so of the run's environment.
TOOLS = "TOOLS"


def schema_of(tool: Tool) -> dict[str, Any]:
    utilities = import_module("transformers.utils.chat_template_utils")
    try:
        return dict(utilities.get_json_schema(tool))
    except (utilities.DocstringParsingException, utilities.TypeHintParsingException) as error:
        raise Error(f"the model cannot be told of the tool {tool!r}: {error}") from error


def source_of(tools: Sequence[Tool]) -> str:
    """The tools, and the functions, imports and constants that they use."""
    statements: dict[str, str] = {}

    def define(name: str, value: object, user: Tool) -> None:
        if name in statements:
            return
        statements[name] = ""  # A function may call itself.
        if isinstance(value, FunctionType) and value.__module__ == user.__module__:
            if value.__name__ != name or value.__closure__:
                raise _cannot_travel(user, name)
            try:
                text = textwrap.dedent(inspect.getsource(value))
            except OSError:
                raise _cannot_travel(user, name) from None
            for each in sorted(_names_in(text) & value.__globals__.keys()):
                define(each, value.__globals__[each], user)
        else:
            text = _statement_for(name, value)
            if not text:
                raise _cannot_travel(user, name)
        del statements[name]  # So that it follows all that it uses.
        statements[name] = text.strip()

    for tool in tools:
        if not isinstance(tool, FunctionType):
            raise _cannot_travel(tool, "its own object")
        define(tool.__name__, tool, tool)
    names = ", ".join(each.__name__ for each in tools)
    return "\n\n\n".join([*statements.values(), f"{TOOLS} = [{names}]\n"])


def _names_in(source: str) -> set[str]:
    """The global names that a function's definition and its body read."""

    def loaded(code: CodeType) -> Iterator[str]:
        for each in dis.get_instructions(code):
            if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                yield each.argval
        for inner in filter(inspect.iscode, code.co_consts):
            yield from loaded(inner)

    return set(loaded(compile(source, "<tool>", "exec", dont_inherit=True)))


def _statement_for(name: str, value: object) -> str:
    if isinstance(value, ModuleType):
        return f"import {name}" if value.__name__ == name else f"import {value.__name__} as {name}"
    with suppress(ValueError, SyntaxError):
        if ast.literal_eval(repr(value)) == value:
            return f"{name} = {value!r}"
    module = getattr(value, "__module__", None)
    own = getattr(value, "__name__", name)
    if module and module != "__main__" and getattr(import_module(module), own, None) is value:
        return f"from {module} import {own}" + ("" if own == name else f" as {name}")
    return ""


def _cannot_travel(tool: Tool, what: str) -> Error:
    return Error(
        f"friends run the tools on their own machines, and {tool!r} uses {what}, which cannot be "
        "written to a file; let it use only plain functions, imports and constants"
    )
