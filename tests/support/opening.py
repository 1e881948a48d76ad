"""Opens the run that a config means, as a start does, with a real `Preparer` in this process."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from trainer.config_loading import config_from, keys_in
from trainer.run.preparer import Preparer
from trainer.run.resuming import RunOptions, open_run
from trainer.state.database import saved_step
from trainer.tasks import prompts


def open_table(home, table, path, capabilities, **flags):
    config = config_from(table, path)
    options = RunOptions(config, capabilities, keys_in(table), **flags)
    with TemporaryDirectory(dir=home.path) as scratch:
        opened = open_run(home, options, Preparer(capabilities, config.seed), Path(scratch))
    opened.note_start(home, saved_step(opened.results.database))
    return opened


def correct_the_prompts(monkeypatch):
    """As a later release might."""
    worded = prompts._Prompter._worded

    def corrected(self, problem, *arguments, **named):
        prompt = worded(self, problem, *arguments, **named)
        return replace(prompt, head=f"1{prompt.head}")

    monkeypatch.setattr(prompts._Prompter, "_worded", corrected)
