"""The last line of the caller's terminal, which says what a command is doing."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def live_line(quiet: bool) -> Iterator[Callable[[str], None]]:
    """Yields what shows a line in place of the last. A file or a notebook gets none."""
    if quiet or not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    console = Console(stderr=True, soft_wrap=True)
    prints_beside = sys.stdout.isatty()
    with Live(
        console=console, auto_refresh=False, transient=True, redirect_stdout=prints_beside
    ) as live:
        console.show_cursor()

        def show(line: str) -> None:
            text = Text(line, style="dim")
            text.truncate(console.width - 1, overflow="ellipsis")
            live.update(text, refresh=True)

        yield show
