"""Values on their way between the tests and the solution: JSON whose lists open with a kind.

The tests get data alone, and never the solution's code. An object of the solution's stays where it
is, and the tests get a `Handle`. That equals only itself, so it cannot claim to equal everything.
"""

import builtins
import marshal
import sys
from collections import deque
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

_COLLECTIONS = {each.__name__: each for each in (list, tuple, set, frozenset, deque, bytes)}
# Numbers that are rebuilt from their text, each with its module.
_NUMBERS = {"complex": "builtins", "Fraction": "fractions", "Decimal": "decimal"}
#: The name of the module in which the code of each sandbox runs.
MODULE = "solution"


class Handle:
    """Stands for an object in the solution's sandbox, where `ask` has an operation done on it."""

    def __init__(self, number: int, ask: Callable[..., Any]) -> None:
        vars(self).update(_number=number, _ask=ask)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self._ask("call", self, arguments, named)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # NumPy would believe that it is an array.
            raise AttributeError(name)
        return self._ask("getattr", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._ask("setattr", self, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self._ask("getitem", self, key)

    def __iter__(self) -> Any:
        return iter(self._ask("list", self))

    def __bool__(self) -> bool:
        return bool(self._ask("bool", self))

    def __len__(self) -> int:
        return int(self._ask("len", self))

    def __str__(self) -> str:
        return str(self._ask("str", self))


class Crossing:
    """One end of the way between the two sandboxes, which turns values into JSON and back.

    `shared` are the classes of the task's own code, whose instances cross as data. The solution's
    end has the `space` that its code runs in, and the tests' end has `ask`.
    """

    def __init__(
        self,
        shared: dict[str, type] | None = None,
        space: dict[str, Any] | None = None,
        ask: Callable[..., Any] | None = None,
    ) -> None:
        self._shared = shared or {}
        self._space = space
        self._ask = ask
        self._held: dict[int, Any] = {}

    def plain(self, value: Any) -> Any:
        kind = type(value)
        if kind.__module__ == "numpy" and hasattr(value, "tolist"):
            data = self.plain(value.tolist())
            return ["array", data] if value.shape else data
        if value is None or isinstance(value, (bool, int, float, str)):
            return value
        if isinstance(value, dict):
            return ["dict", *map(self.plain, value.items())]
        if _NUMBERS.get(kind.__name__) == kind.__module__:
            return [kind.__name__, str(value)]
        if isinstance(value, type) and value.__module__ == "builtins":
            return ["type", value.__name__]
        if kind.__name__ in self._shared:
            return ["instance", kind.__name__, self.plain(vars(value))]
        for name, collection in _COLLECTIONS.items():
            if isinstance(value, bytes | bytearray if name == "bytes" else collection):
                return [name, *map(self.plain, value)]
        return self._object(value)

    def _object(self, value: Any) -> Any:
        if isinstance(value, Handle):
            return ["handle", value._number]
        if isinstance(value, Iterable) and type(value).__module__ != MODULE:
            return ["list", *map(self.plain, value)]
        if self._space is not None:
            self._held[id(value)] = value
            return ["handle", id(value)]
        if isinstance(value, FunctionType) and not value.__closure__:
            return ["function", marshal.dumps(value.__code__).hex()]
        raise TypeError(f"a {type(value).__name__} cannot be given to the solution")

    def restored(self, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        match value:
            case ["handle", number] if self._ask:
                return self._held.setdefault(number, Handle(number, self._ask))
            case ["handle", number]:
                return self._held[number]
            case ["function", code] if self._space is not None:
                return FunctionType(marshal.loads(bytes.fromhex(code)), self._space)
            case ["type", name] if isinstance(kind := getattr(builtins, name), type):
                return kind
            case ["instance", name, fields]:
                instance: object = object.__new__(self._shared[name])
                vars(instance).update(self.restored(fields))
                return instance
            case ["array", data]:  # Only tests that use NumPy expect one.
                numpy = sys.modules.get("numpy")
                return numpy.array(self.restored(data)) if numpy else self.restored(data)
            case [name, text] if name in _NUMBERS:
                return getattr(__import__(_NUMBERS[name]), name)(text)
        return (_COLLECTIONS | {"dict": dict})[value[0]](map(self.restored, value[1:]))
