"""Commands called in the tests' own process, which saves starting Python for each."""

import importlib
import io
import os
import subprocess
import sys
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from types import SimpleNamespace
from unittest.mock import patch

from node.runtime.hardware import detect_hardware
from tests.support.commands import Commands


class InProcessCommands(Commands):
    """`run` calls the program's `main`. Daemons are still started as processes.

    A node that gets as far as its daemon needs `--priority normal`, or it would lower ours.
    """

    def run(self, command, *arguments):
        main = importlib.import_module(f"{command}.cli.app").main
        line = [f"intellect-{command}", *map(str, arguments)]
        stdout = io.StringIO()
        stderr = io.StringIO()
        code = 0
        with (
            chdir(self.folder),
            patch.dict(os.environ),
            patch.object(sys, "argv", line),
            patch("node.cli.command.start_logging"),
            redirect_stdout(stdout),
            redirect_stderr(stderr),
        ):
            try:
                main()
            except SystemExit as ending:
                code = ending.code or 0
            finally:
                detect_hardware.cache_clear()  # --device may have hidden a card.
        return subprocess.CompletedProcess(line, code, stdout.getvalue(), stderr.getvalue())


@contextmanager
def child_in_process(factory, *arguments):
    """Stands in for a `Child`, which would import torch anew."""
    yield SimpleNamespace(remote=factory(*arguments))
