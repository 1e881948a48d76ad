"""`surface.txt` has a line for each public name. Lines are added, and never taken out."""

import inspect
from pathlib import Path

import msgspec
import typer

import intellect_node
from bootstrap.cli import app as bootstrap
from node.cli.app import app as node
from node.net.blocklist import Blocklist
from node.net.links.doors import Door
from node.net.server import Server
from node.net.uploads import Uploads
from node.proof.evidence import Charge
from node.proof.toploc import build_proofs
from node.protocol.envelope import Record
from sim.cli import app as sim
from sim.plan.spec import PlanFile
from sim.scenarios.loading import _File
from trainer.cli.app import app as trainer
from trainer.config import Config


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
    assert Charge in Record.__subclasses__()
    shapes = {
        f"record {each.KIND}": each
        for kind in Record.__subclasses__()
        for each in (kind, *kind.__subclasses__())
        if each.__module__.startswith("node.")
    }
    for name, shape in (shapes | {"config": Config, "scenario": _File, "plan": PlanFile}).items():
        yield from keys(msgspec.inspect.type_info(shape), f"{name} ")
    for route in Server(0, Door(None, "", None), Uploads(None), Blocklist()).routes():
        yield f"route {route.method} {route.path}"
    arguments = ", ".join(inspect.signature(build_proofs).parameters)
    yield f"python node.proof.toploc.build_proofs({arguments})"
    for name in intellect_node.__all__:
        yield f"python intellect_node.{name}"
        if name != "Error":
            parameters = inspect.signature(getattr(intellect_node, name)).parameters.values()
            for place, each in enumerate(parameters):
                where = "" if each.kind is each.KEYWORD_ONLY else f" at {place}"
                yield f"python intellect_node.{name} {each.name}{where}"


def test_nothing_public_has_gone_and_nothing_new_is_unlisted():
    assert set(surface()) == set(Path(__file__).with_name("surface.txt").read_text().splitlines())
