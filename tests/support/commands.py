"""The installed commands, run as a user runs them."""

import io
import json
import subprocess
import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path

from node.cli.status import status
from node.errors import UserError

LOOPBACK = "/ip4/127.0.0.1/tcp/0"


class Commands:
    def __init__(self, folder, programs=None):
        self.folder = folder
        self._programs = programs or Path(sys.executable).parent
        self._started = []

    def run(self, command, *arguments):
        return subprocess.run(
            self.line(command, arguments),
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=1100,
        )

    def mistake(self, command, *arguments):
        """The one message of a command that must exit with 2."""
        result = self.run(command, *arguments)
        assert result.returncode == 2, result.stderr
        assert "Traceback" not in result.stderr
        (message,) = [line for line in result.stderr.splitlines() if line.startswith("error: ")]
        return message

    def spawn(self, name, command, *arguments, before=()):
        return self.spawn_line(name, [*before, *self.line(command, arguments)])

    def spawn_line(self, name, line, stdin=None):
        with (self.folder / f"{name}.log").open("w") as log:
            process = subprocess.Popen(
                line,
                cwd=self.folder,
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                pipesize=1 << 20,  # A trainer stands still once its unread lines fill the pipe.
            )
        self._started.append(process)
        return process

    def start(self, home, command, *arguments, listen=LOOPBACK, before=()):
        """A daemon, by default on loopback, and its ready line."""
        options = ("--home", home, "--listen", listen, "--json")
        process = self.spawn(home, command, *arguments, *options, before=before)
        line = process.stdout.readline()
        assert line, self.log(home)
        return process, json.loads(line)

    def bootstrap(self):
        return ("--bootstrap", self.start("bootstrap", "bootstrap", "start")[1]["address"])

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def json(self, command, *arguments):
        result = self.run(command, *arguments, "--json")
        assert result.returncode == 0, result.stderr
        return [json.loads(line) for line in result.stdout.splitlines()]

    def as_printed(self, command, folder):
        """A line for a shell in another folder, with which the installed commands are found."""
        return ["sh", "-c", f'cd "$0" && PATH="$1:$PATH" && exec {command}', folder, self._programs]

    def status(self, home):
        """What `status --json` prints. A process for each poll would take a core from the run."""
        with suppress(UserError), redirect_stdout(io.StringIO()) as printed:
            status(self.folder / home, as_json=True)
            return json.loads(printed.getvalue())
        return {}

    def stop(self):
        for process in self._started:
            process.terminate()
        for process in self._started:
            try:
                process.wait(20)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
            process.stdout.close()
            if process.stdin:
                process.stdin.close()

    def line(self, command, arguments):
        return [self._programs / f"intellect-{command}", *map(str, arguments)]
