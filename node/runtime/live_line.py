"""The last line of a terminal, which says what a command is doing. A file never gets it."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from node.runtime.output import printable
from node.runtime.progress import current_task

#: Shows a line in place of the last. An empty one takes that away.
Draw = Callable[[str], None]
_SECONDS = 0.25


def _task_in_words() -> str:
    return str(current_task() or "")


_sources: list[Callable[[], str]] = [_task_in_words]


@contextmanager
def showing(source: Callable[[], str]) -> Iterator[None]:
    """During the block the line is what `source` says, which is called from another thread."""
    _sources.append(source)
    try:
        yield
    finally:
        _sources.remove(source)


@contextmanager
def live_line(draw: Draw | None = None) -> Iterator[None]:
    """Keeps the line up to date, by default on standard error if that is a terminal."""
    if not (draw or _has_terminal()):
        yield
        return
    done = threading.Event()

    def keep_drawing() -> None:
        with suppress(OSError), ExitStack() as stack:  # The terminal may have been closed.
            show = draw or _on_terminal(stack)
            shown = ""
            while not done.wait(_SECONDS):
                line = printable(_sources[-1]())
                if line != shown:
                    show(line)
                    shown = line

    thread = threading.Thread(target=keep_drawing, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _has_terminal() -> bool:
    """A job in the background would draw over its shell's prompt."""
    if not sys.stderr.isatty():
        return False
    try:
        return os.tcgetpgrp(sys.stderr.fileno()) == os.getpgrp()
    except OSError:  # No shell controls this process by that terminal, as under torchrun.
        return True


def _on_terminal(stack: ExitStack) -> Draw:
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    # Whatever else is printed goes above the line. It is not wrapped, so a ticket can be copied.
    console = Console(stderr=True, soft_wrap=True)
    live = Live(
        console=console, auto_refresh=False, transient=True, redirect_stdout=sys.stdout.isatty()
    )
    stack.callback(live.stop)

    def draw(line: str) -> None:
        if line and not live.is_started:
            live.start()
            console.show_cursor()  # It would stay hidden after a kill.
        text = Text(line, style="dim")
        text.truncate(console.width - 1, overflow="ellipsis")
        live.update(text, refresh=True)

    return draw
