"""A digest of what a function does: its code, and the values that it can be seen to use.

It is the same in every process, so it takes in no address and no order of a set. The caller's own
code and objects are followed to their end. A library's are not, as they hold much that varies.
"""

import dis
import hashlib
import inspect
import os
import re
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import date, time, timedelta
from functools import partial
from numbers import Number
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

_PLAIN = (
    type(None),
    type(...),
    str,
    bytes,
    bytearray,
    Number,
    range,
    PurePath,
    date,
    time,
    timedelta,
)
_LIBRARY_FOLDERS = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
# A credential that is renewed changes no reward.
_CREDENTIAL = re.compile(r"(?i)(?:^|_)(?:api_?key|access_key|secret|password|token)$")
_MAX_DEPTH = 64
# Of a larger array, such as a judge model's weights, about this many evenly spaced items count.
_ARRAY_ITEMS = 1 << 16


def fingerprint(function: object) -> str:
    return _Walk().digest(function, is_followed=True)


class _Walk:
    """One pass over all that a function refers to, in which each value is digested once."""

    def __init__(self) -> None:
        # Each value is kept, so that no other gets its id.
        self._seen: dict[int, tuple[object, str]] = {}
        self._depth = 0

    def digest(self, value: object, is_followed: bool = False) -> str:
        if isinstance(value, _PLAIN):
            return repr(value)
        if id(value) not in self._seen:
            kind = type(value).__qualname__
            parts: list[str] = []
            self._seen[id(value)] = (value, kind)  # For what refers back to it.
            self._depth += 1
            with suppress(Exception):  # Looking at a stranger's object may raise anything.
                if self._depth < _MAX_DEPTH:
                    for part in self._parts(value, is_followed):  # Those before an error count.
                        parts.append(part)
            self._depth -= 1
            text = repr((kind, parts)).encode(errors="backslashreplace")
            self._seen[id(value)] = (value, hashlib.sha256(text).hexdigest())
        return self._seen[id(value)][1]

    def _parts(self, value: Any, is_followed: bool) -> Iterator[str]:
        if isinstance(value, dict):
            yield from sorted(f"{self.digest(k)}: {self.digest(v)}" for k, v in value.items())
        elif isinstance(value, set | frozenset):
            yield from sorted(map(self.digest, value))
        elif isinstance(value, list | tuple | deque):
            yield from map(self.digest, value)
        elif isinstance(value, re.Pattern):
            yield repr((value.pattern, value.flags))
        elif isinstance(value, CodeType):
            yield repr((value.co_code, value.co_names, value.co_varnames, value.co_argcount))
            yield self.digest(value.co_consts)
        elif isinstance(value, FunctionType):
            yield from self._of_function(value)
        elif isinstance(value, MethodType):
            yield self.digest(value.__func__)
            yield self.digest(value.__self__, is_followed)
        elif isinstance(value, partial):
            yield self.digest(value.func, is_followed)
            yield self.digest((value.args, value.keywords))
        elif isinstance(value, property):
            yield self.digest(value.fget)
        elif isinstance(value, type):
            yield from self._of_class(value)
        elif isinstance(value, ModuleType):
            yield value.__name__
        elif inspect.isbuiltin(value):
            yield value.__name__
            yield self.digest(value.__self__)
        elif hasattr(type(value), "__array__"):
            yield from self._of_array(value)
        else:
            yield from self._of_object(value, is_followed)

    def _of_function(self, function: FunctionType) -> Iterator[str]:
        code = function.__code__
        space = function.__globals__
        is_own = not _is_of_library(space.get("__name__", ""))
        yield self.digest(code) if is_own else f"{function.__module__}.{function.__qualname__}"
        yield self.digest((function.__defaults__, function.__kwdefaults__, vars(function)))
        used = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # It has no value yet.
                used.append(cell.cell_contents)
        if not is_own:
            yield self.digest(used)
            return
        codes = list(_codes_in(code))
        steps = (step for each in codes for step in dis.get_instructions(each))
        loaded = sorted({each.argval for each in steps if each.opname == "LOAD_GLOBAL"})
        used += [space[name] for name in loaded if name in space]
        names = sorted({name for each in codes for name in each.co_names})
        yield self.digest(list(_with_attributes(used, names)))
        if {"environ", "getenv"} & set(names):
            texts = (text for each in codes for text in each.co_consts if text in _variables())
            yield self.digest({text: os.environ[text] for text in texts})

    def _of_class(self, kind: type) -> Iterator[str]:
        for each in kind.__mro__:
            if _is_of_library(each.__module__):
                yield f"{each.__module__}.{each.__qualname__}"
            else:
                members = vars(each).items()
                yield self.digest({n: m for n, m in members if n[:2] != "__" or callable(m)})

    def _of_array(self, array: Any) -> Iterator[str]:
        flat = (array.to_numpy() if hasattr(array, "to_numpy") else array).reshape(-1)
        yield repr(tuple(array.shape))
        yield self.digest(flat[:: 1 + len(flat) // _ARRAY_ITEMS].tolist())

    def _of_object(self, value: Any, is_followed: bool) -> Iterator[str]:
        kind = type(value)
        yield self.digest(kind)
        fields = dict(getattr(value, "__dict__", {}))
        for name, member in inspect.getmembers_static(kind, inspect.ismemberdescriptor):
            if name[:2] != "__" or name in ("__func__", "__wrapped__"):
                with suppress(AttributeError):
                    fields[name] = member.__get__(value)
        is_record = isinstance(value, SimpleNamespace) or hasattr(kind, "__dataclass_fields__")
        if is_followed or is_record or not _is_of_library(kind.__module__):
            yield self.digest(fields)
            return
        kept = ("__func__", "__wrapped__", "func", "_value_")
        yield self.digest({n: f for n, f in fields.items() if n in kept or _is_setting(n, f)})
        if hasattr(kind, "state_dict"):  # One of torch's modules.
            yield self.digest(dict(value.state_dict()))


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in filter(inspect.iscode, code.co_consts):
        yield from _codes_in(each)


def _with_attributes(values: Iterable[object], names: list[str]) -> Iterator[object]:
    """The values, and those attributes of the caller's own modules that the code may name.

    An example is `settings.WEIGHT`.
    """
    waiting = deque(values)
    modules: set[str] = set()
    while waiting:
        value = waiting.popleft()
        yield value
        if isinstance(value, ModuleType) and value.__name__ not in modules:
            modules.add(value.__name__)
            if not _is_of_library(value.__name__):
                waiting += [vars(value)[name] for name in names if name in vars(value)]


def _variables() -> list[str]:
    return [name for name in os.environ if not _CREDENTIAL.search(name)]


def _is_setting(name: str, value: object) -> bool:
    """Whether a library's object has this field as a setting, such as a model's name."""
    if name.startswith("_") or _CREDENTIAL.search(name):
        return False
    if isinstance(value, dict):
        value = list(value.values())
    items = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(each, _PLAIN) for each in items)


def _is_of_library(module: str) -> bool:
    if module.partition(".")[0] in sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return file.startswith(_LIBRARY_FOLDERS) or "site-packages" in PurePath(file).parts
