"""Runs one of the project's commands for a Python caller."""

import json
import os
import selectors
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

from intellect_node._errors import Error
from intellect_node._live_line import live_line
from intellect_node._relay import ADDRESS_VARIABLE, Relay

Event = dict[str, Any]
_TICKET_VARIABLE = "INTELLECT_TICKET"


def flags(**options: object) -> list[str]:
    """Options as a command's words. None and False are left out, and a list repeats its flag."""
    words = []
    for name, value in options.items():
        flag = f"--{name.replace('_', '-')}"
        values = value if isinstance(value, list | tuple) else [value]
        for each in values:
            if each is True:
                words.append(flag)
            elif each is not None and each is not False:
                words.append(f"{flag}={each}")
    return words


def run_command(
    arguments: list[str],
    quiet: bool,
    caller: Mapping[str, object] | None = None,
    relay: Relay | None = None,
    on_event: Callable[[Event], None] = lambda _: None,
    ticket: str | None = None,
) -> list[Event]:
    """Runs it, and returns its lines of JSON. After any exception, it has stopped in good order."""
    environment = dict(os.environ)
    if relay:
        environment[ADDRESS_VARIABLE] = relay.address
    if ticket:  # Any user of the machine can read a process's arguments.
        environment[_TICKET_VARIABLE] = ticket
    if paths := environment.get("PYTHONPATH"):  # Those may hold the caller's own trainer.py.
        environment["PYTHONPATH"] = f"{Path(__file__).parents[1]}{os.pathsep}{paths}"
    program, *rest = arguments
    line = [sys.executable, "-P", "-m", "trainer.cli.called", program, json.dumps(caller), *rest]
    events: list[Event] = []
    log: deque[str] = deque(maxlen=20)

    def hear(text: str) -> None:
        event = json.loads(text)
        if event.get("event") == "progress":
            return show_progress(event["text"])
        events.append(event)
        return on_event(event)

    def note(text: str) -> None:
        log.append(text)
        if not quiet:
            print(text, file=sys.stderr, flush=True)

    # In a session of its own, so that Ctrl-C reaches it only through us.
    with (
        live_line(quiet) as show_progress,
        subprocess.Popen(
            line,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=environment,
            start_new_session=True,
        ) as process,
    ):
        assert process.stdin
        assert process.stdout
        assert process.stderr
        readers = {process.stdout: hear, process.stderr: note}
        try:
            _attend(readers, relay)
        except BaseException:
            process.stdin.close()  # It saves, and ends.
            if relay:
                relay.socket.close()
            _attend(readers | {process.stdout: lambda _: None}, None)
            raise
        process.wait()
    if process.returncode:
        if events and events[-1].get("event") == "failed":
            raise Error(events[-1]["cause"])
        raise Error("\n".join([*log, f"exit code {process.returncode}"]))
    return events


def _attend(readers: Mapping[IO[bytes], Callable[[str], None]], relay: Relay | None) -> None:
    """Passes on whole lines, and answers the relay, until every stream has ended."""
    unfinished = dict.fromkeys(readers, b"")
    with selectors.DefaultSelector() as selector:
        for stream in readers:
            selector.register(stream, selectors.EVENT_READ, stream)
        if relay:
            selector.register(relay.socket, selectors.EVENT_READ)
        while unfinished:
            for key, _ in selector.select():
                if relay and key.data is None:
                    relay.answer()
                elif data := os.read(key.fd, 1 << 16):
                    *lines, unfinished[key.data] = (unfinished[key.data] + data).split(b"\n")
                    for each in lines:
                        readers[key.data](each.decode(errors="replace"))
                else:
                    selector.unregister(key.data)
                    del unfinished[key.data]
