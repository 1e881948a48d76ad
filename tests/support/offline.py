"""The trainer's commands that need no swarm, run in this process, which has torch already."""

import logging
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from node.errors import UserError
from tests.support.outputs import says
from trainer.cli import models, trying
from trainer.cli.app import app


class Offline:
    """Runs `intellect-trainer` in `folder`. An error is raised, and the log goes to `caplog`."""

    def __init__(self, folder):
        self.folder = folder

    def run(self, *arguments):
        result = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    def json(self, *arguments):
        return says(app, *arguments)

    def mistake(self, *arguments):
        with pytest.raises(UserError) as caught:
            self.run(*arguments)
        return str(caught.value)


def _in_this_process(factory, *arguments, **_):
    return nullcontext(SimpleNamespace(remote=factory(*arguments)))


@pytest.fixture
def offline(tmp_path, monkeypatch, caplog):
    """Reward functions and environments still get their own processes, but the model does not."""
    monkeypatch.chdir(tmp_path)
    for module in (models, trying):
        monkeypatch.setattr(module, "Child", _in_this_process)
    caplog.set_level(logging.INFO, "trainer")
    return Offline(tmp_path)
