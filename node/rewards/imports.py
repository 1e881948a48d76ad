"""All that a plug-in runs beside its own file: local modules, and the packages that they import.

This needs a process in which the plug-in has been loaded, since that may change `sys.path`. Imports
that have not yet happened are found in the source. Nothing here runs a module.
"""

import ast
import importlib.metadata
import importlib.util
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path

from node.protocol.tasks import ConformanceSuite
from node.rewards.plugins import Plugin, read_code


def imports_of(plugins: Sequence[Plugin], ours: Collection[str]) -> ConformanceSuite:
    """A suite with no cases yet. `ours` are the modules that were there before the plug-ins."""
    distributions = importlib.metadata.packages_distributions()
    packages: dict[str, str] = {}
    modules, named = local_modules(plugins, ours)
    for top in {name.partition(".")[0] for name in named} - {*modules, *sys.stdlib_module_names}:
        packages |= {each: version_of(each) or "" for each in distributions.get(top, ())}
    return ConformanceSuite(dict(sorted(modules.items())), dict(sorted(packages.items())))


def local_modules(
    plugins: Sequence[Plugin], ours: Collection[str]
) -> tuple[dict[str, str], set[str]]:
    """The digest of each, and the names of all that they and the plug-ins import."""
    own_packages = {each.target.split(":")[0].split(".")[0] for each in plugins if each.package}
    named = {name for each in plugins for name in _imported_by(each.source, "")}
    waiting = [*named, *(sys.modules.keys() - set(ours))]
    seen: set[str] = set()
    modules: dict[str, str] = {}
    while waiting:
        name = waiting.pop()
        top = name.partition(".")[0]
        is_skipped = name in seen or top in sys.stdlib_module_names or top.startswith("_plugin_")
        seen.add(name)
        path = None if is_skipped else _file_of(name)
        if not path:
            continue
        if top in own_packages or not _is_installed(path):
            source, modules[name] = read_code(path)
            package = name if path.name == "__init__.py" else name.rpartition(".")[0]
            found = {*_imported_by(source, package)} if path.suffix == ".py" else set()
            named |= found
            waiting += found
    return modules, named


def digests_of(modules: Collection[str]) -> dict[str, tuple[str, str]]:
    """The path and the digest of each that is here."""
    paths = {name: _file_of(name) for name in modules}
    return {name: (str(path), read_code(path)[1]) for name, path in paths.items() if path}


def version_of(package: str) -> str | None:
    """The installed version, without the label of its build, such as +cpu."""
    with suppress(importlib.metadata.PackageNotFoundError, ValueError):
        return importlib.metadata.version(package).partition("+")[0][:64]
    return None


def _is_installed(path: Path) -> bool:
    return bool({"site-packages", "dist-packages", "lib-dynload"} & {*path.parts}) or (
        path.parent == Path(ast.__file__).parent
    )


def _file_of(name: str) -> Path | None:
    if module := sys.modules.get(name):
        file = getattr(module, "__dict__", {}).get("__file__")
    else:
        folders = sys.path
        for part in name.split("."):
            # By its last part alone, or a namespace package would look for its parent.
            if not (part.isidentifier() and (spec := PathFinder.find_spec(part, folders))):
                return None
            file = spec.origin
            folders = [str(Path(each, part)) for each in folders if Path(each, part).is_dir()]
    return Path(file) if file and Path(file).is_absolute() and Path(file).is_file() else None


def _imported_by(source: bytes, package: str) -> Iterator[str]:
    """The names that a source imports, with the packages above each. Not all are modules."""
    with suppress(SyntaxError, ValueError, ImportError):  # Its import will say what is wrong.
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import | ast.ImportFrom):
                above = ""
                if isinstance(node, ast.ImportFrom):
                    relative = "." * node.level + (node.module or "")
                    above = f"{importlib.util.resolve_name(relative, package)}."
                for parts in ((above + each.name).split(".") for each in node.names):
                    yield from (".".join(parts[: n + 1]) for n in range(len(parts)))
