"""A command on a terminal of its own."""

import fcntl
import os
import pty
import re
import struct
import subprocess
import termios
import threading
from contextlib import contextmanager, suppress

from tests.support.waiting import wait_for

_CONTROLS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class Terminal:
    def __init__(self, process):
        self.process = process
        self.raw = b""

    @property
    def text(self):
        """All that it has shown. Each version of the live line is a line of its own."""
        return _CONTROLS.sub("", self.raw.decode(errors="replace")).replace("\r", "\n")

    def find(self, pattern, after=0, seconds=120):
        try:
            return wait_for(lambda: re.search(pattern, self.text[after:]), seconds, 0.1)
        except AssertionError:
            raise AssertionError(f"no {pattern!r} in: {self.text[-3000:]}") from None


@contextmanager
def on_terminal(line, folder):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 40, 160, 0, 0))
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    environment = os.environ | {"TERM": "xterm"}
    process = subprocess.Popen(
        [*map(str, line)], cwd=folder, env=environment, start_new_session=True, **streams
    )
    os.close(theirs)
    terminal = Terminal(process)

    def read():
        with suppress(OSError):
            while data := os.read(ours, 1 << 16):
                terminal.raw += data
        os.close(ours)

    threading.Thread(target=read, daemon=True).start()
    try:
        yield terminal
    finally:
        process.terminate()
        try:
            process.wait(30)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
