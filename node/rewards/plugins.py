"""Users' reward functions, task generators and environments. A run names them, and carries no code.

One is found under an entry point of an installed package, or given as `--plugin FILE.py:NAME`. A
library's environment is there only if it is given, as `--plugin LIBRARY:ID`.
"""

import importlib.metadata
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from node.errors import UserError
from node.protocol.episodes import library_of, runs_code
from node.protocol.fields import Digest, MiB, digest_of
from node.runtime.reading import read_limited

REWARD_GROUP = "intellect_node.rewards"
TASKS_GROUP = "intellect_node.tasks"
ENVIRONMENTS_GROUP = "intellect_node.environments"
_MAX_FILE_SIZE = 64 * MiB
_ID = re.compile(r"[\w.:/+-]+")
_PACKAGE = Path(__file__).parents[1]


@dataclass(frozen=True)
class Plugin:
    """A user's function or class, from an installed package or from a file.

    A package's `version` is its own, and a file's the start of its SHA-256. A file's `source` is
    read once, so that an edit changes nothing until the next start.
    """

    name: str
    version: str
    target: str
    package: str = ""
    source: bytes = field(default=b"", repr=False)

    @property
    def label(self) -> str:
        """What a run calls it."""
        return f"{self.name}@{self.version}"

    def load(self, may_be_list: bool = False) -> Callable[..., Any]:
        place, _, name = self.target.rpartition(":")
        try:
            if self.package:
                function = importlib.metadata.EntryPoint(self.name, self.target, "").load()
            else:
                function = getattr(self._module(Path(place)), name, None)
        except (Exception, SystemExit) as error:  # A user's code may raise anything.
            raise UserError(f"cannot load the plug-in {self.target}: {explain(error)}") from error
        if not (callable(function) or (may_be_list and isinstance(function, list))):
            raise UserError(f"{place} has no function or class {name!r}")
        return function  # type: ignore[no-any-return]

    def _module(self, path: Path) -> ModuleType:
        """The functions of one file share it, and so whatever it loads."""
        name = f"_plugin_{self.version}"
        if name not in sys.modules:
            sys.path.append(str(path.parent))
            sys.modules[name] = module = ModuleType(name)
            module.__file__ = str(path)
            exec(compile(self.source, path, "exec"), vars(module))
        return sys.modules[name]


def explain(error: BaseException, hides_folders: bool = False) -> str:
    """The exception, and the last line of the user's own code that it passed through."""
    installed = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), "<")
    frames = traceback.extract_tb(error.__traceback__)
    frames_of_others = [each for each in frames if _PACKAGE not in Path(each.filename).parents]
    own = [each for each in frames_of_others if not each.filename.startswith(installed)]
    text = f"{type(error).__name__}: {error!s:.500}"
    if frames_of_others:
        frame = (own or frames_of_others)[-1]
        file = Path(frame.filename).name if hides_folders else frame.filename
        text += f" ({file}, line {frame.lineno}, in {frame.name})"
    return text


def read_code(path: Path) -> tuple[bytes, Digest]:
    """The same file has other line ends after a checkout on Windows, and the same digest."""
    source = read_limited(path, _MAX_FILE_SIZE)
    return source, digest_of(source.replace(b"\r\n", b"\n"))


def find_plugins(group: str, given: Sequence[str]) -> dict[str, Plugin]:
    """The plug-ins of an entry point group and those `given`, by name. Nothing is imported."""
    plugins = [
        Plugin(each.name, each.dist.version, each.value, each.dist.name)
        for each in importlib.metadata.entry_points(group=group)
        if each.dist
    ]
    for text in given:
        if library := library_of(text):
            plugins.append(_of_library(text, library))
            continue
        place, _, name = text.rpartition(":")
        if not (name.isidentifier() and len(name) <= 48 and place.endswith(".py")):
            raise UserError(
                f"--plugin takes FILE.py:FUNCTION, FILE.py:CLASS or LIBRARY:ID, not {text!r}"
            )
        path = Path(place).expanduser().absolute()
        source, digest = read_code(path)
        plugins.append(Plugin(name, digest[:12], f"{path}:{name}", source=source))
    return {each.name: each for each in plugins if len(each.label) <= 64}


def _of_library(name: str, library: str) -> Plugin:
    try:
        plugin = Plugin(name, importlib.metadata.version(library), name, library)
    except importlib.metadata.PackageNotFoundError:
        raise UserError(f"{name} needs a library; install intellect-node[{library}]") from None
    if len(plugin.label) > 64 or not _ID.fullmatch(name):
        raise UserError(f"{name!r} must be a plain id, of 64 characters at most with its version")
    return plugin


def how_to_get(label: str, package: str) -> str:
    name, _, version = label.partition("@")
    library = library_of(name)
    if library and _ID.fullmatch(name) and _ID.fullmatch(version):
        more = f" and the package {name.partition(':')[2]}" if library == "verifiers" else ""
        flags = f"--plugin {name} --allow-code" if runs_code(name) else f"--plugin {name}"
        return f"install {library}=={version}{more}, if you trust it, and pass {flags}"
    if re.fullmatch(r"[\w.-]+", package):
        return f"install {package}=={version}, if you trust it"
    return f"get its file from the run's owner (SHA-256 {version}...) and pass --plugin FILE:{name}"
