"""The model folders that a run hands to its users."""

import json

from typer.testing import CliRunner

from node.runtime.folders import update_folder
from trainer.cli.app import app
from trainer.model.policy_files import rewrite
from trainer.model.starting_model import StartingModel


def untrained_result(start, folder):
    """The `model/` of a run that has changed no weight."""
    starting = StartingModel(str(start))
    starting.describe(folder / "description")
    rewrite(starting.folder, folder / "description", folder / "policy")
    update_folder(folder / "policy", folder / "model")
    return folder / "model"


def says(program, *arguments):
    """A command's JSON lines, in this process."""
    result = CliRunner().invoke(program, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return [json.loads(line) for line in result.stdout.splitlines()]


def export(frozen, name, *options):
    says(app, "export", "--home", frozen.trainer, "--out", frozen.folder / name, *options)
    return frozen.folder / name
