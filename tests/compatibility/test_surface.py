"""`surface.txt` has a line for each flag, key and Python name that users have.

`make surface` writes it again. A line that goes is a break, which needs a step in the changelog.
"""

import inspect
from pathlib import Path

import msgspec
import typer

import intellect_node
from bootstrap.cli import app as bootstrap
from node.cli.app import app as node
from sim.cli import app as sim
from sim.scenarios.loading import _File
from sim.virtual.spec import PlanFile
from trainer.cli.app import app as trainer
from trainer.config import Config

SNAPSHOT = Path(__file__).with_name("surface.txt")


def keys(shape, prefix):
    for inner in (getattr(shape, "item_type", None), *getattr(shape, "types", ())):
        yield from keys(inner, prefix) if inner else ()
    for field in getattr(shape, "fields", ()):
        yield prefix + field.name
        yield from keys(field.type, f"{prefix}{field.name}.")


def surface():
    for program, app in {
        "bootstrap": bootstrap,
        "node": node,
        "sim": sim,
        "trainer": trainer,
    }.items():
        for name, command in typer.main.get_command(app).commands.items():
            for each in command.params:
                flags = each.opts if each.param_type_name == "option" else ["ARGUMENT"]
                yield from (f"intellect-{program} {name} {flag}" for flag in flags)
    for name, shape in {"config": Config, "scenario": _File, "plan": PlanFile}.items():
        yield from keys(msgspec.inspect.type_info(shape), f"{name} ")
    for name in intellect_node.__all__:
        yield f"python intellect_node.{name}"
        if name != "Error":
            parameters = inspect.signature(getattr(intellect_node, name)).parameters.values()
            for place, each in enumerate(parameters):
                where = "" if each.kind is each.KEYWORD_ONLY else f" at {place}"
                yield f"python intellect_node.{name} {each.name}{where}"


def test_the_snapshot_is_the_surface():
    assert set(surface()) == set(SNAPSHOT.read_text().splitlines()), "run `make surface`"


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(set(surface()))))
