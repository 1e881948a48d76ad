"""What every command has in common: options, signals and exit codes."""

import asyncio
import inspect
import os
import re
import resource
import signal
import sys
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from node import __version__
from node.errors import GaveUp, UserError, cause_of
from node.runtime import disk
from node.runtime.child import STOP_SIGNALS, ChildFailed
from node.runtime.hardware import has_compute
from node.runtime.live_line import Draw, live_line
from node.runtime.logs import start_logging
from node.runtime.output import print_whole, printable
from node.runtime.scratch import clear_leftovers

# Each job that waits for its turn at a device takes one, however few cores there are.
_THREADS = 32

Command = Callable[..., None]

HomeOption = Annotated[
    Path | None,
    typer.Option("--home", metavar="DIR", help="Folder for the key and all other state."),
]
BootstrapOption = Annotated[
    list[str] | None,
    typer.Option(
        "--bootstrap",
        metavar="MULTIADDR",
        help="A DHT entry point. Repeatable, and remembered in the home.",
    ),
]
ListenOption = Annotated[
    str | None,
    typer.Option(
        "--listen",
        metavar="MULTIADDR",
        help="Where the DHT listens, such as /ip4/0.0.0.0/tcp/4600. Port 0 picks one.",
    ),
]
JsonOption = Annotated[
    bool, typer.Option("--json", help="Print JSON lines. Logs go to standard error.")
]


def check_hex(text: str, what: str) -> str:
    if not re.fullmatch(r"[0-9a-fA-F]{64}", text.strip()):
        raise UserError(f"bad {what} {text!r}; expected 64 hex digits")
    return text.strip().lower()


def make_folder(path: Path) -> Path:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot make the folder {path}: {error.strerror}") from error
    return path.absolute()


def require_compute(purpose: str) -> None:
    if not has_compute():
        raise UserError(f"{purpose} needs the 'compute' extra: install intellect-node[compute]")


def takes(name: str, group: type) -> Callable[[Command], Command]:
    """Gives a command each field of this dataclass as an option, in place of its `name`."""
    shared = inspect.signature(group).parameters

    def decorate(command: Command) -> Command:
        own = [each for each in inspect.signature(command).parameters.values() if each.name != name]
        every = [each.replace(kind=each.KEYWORD_ONLY) for each in (*own, *shared.values())]

        @wraps(command)
        def run(**values: Any) -> None:
            grouped = {field: values.pop(field) for field in shared}
            values[name] = group(**grouped)
            command(**values)

        vars(run)["__signature__"] = inspect.Signature(every)
        run.__annotations__ = {each.name: each.annotation for each in every}
        return run

    return decorate


def new_app(summary: str) -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )

    def show_version(wanted: bool) -> None:
        if wanted:
            print(__version__)
            raise typer.Exit

    option = typer.Option("--version", callback=show_version, help="Print the version and exit.")

    @app.callback(help=summary)
    def _(version: Annotated[bool, option] = False) -> None: ...

    return app


class CommandFailed(SystemExit):
    """Ends a command with an exit code, and a message that `run_app` shows."""

    def __init__(self, message: str, code: int) -> None:
        super().__init__(code)
        self.message = message


def fail(message: str, code: int) -> NoReturn:
    raise CommandFailed(message, code)


def _print_failure(message: str) -> None:
    print_whole(f"error: {message}", sys.stderr)


def run_app(
    app: typer.Typer,
    *,
    show_failure: Callable[[str], None] = _print_failure,
    show_progress: Draw | None = None,
    **context: Any,
) -> None:
    """Runs one of the app's commands. A user's mistake exits with 2, and a failure with 1."""
    with suppress(ValueError, OSError):  # A trainer holds a connection for each member.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1 << 16), most))
    start_logging()
    clear_leftovers()
    try:
        with live_line(show_progress):
            _run_or_fail(app, context)
    except CommandFailed as failure:
        with suppress(OSError):  # The log may be on the disk that is full.
            show_failure(printable(failure.message))
        raise


def _run_or_fail(app: typer.Typer, context: dict[str, Any]) -> None:
    try:
        app(**context)
    except Exception as error:
        if mistake := _find(error, UserError):
            fail(cause_of(mistake), 2)
        if failure := _find(error, GaveUp, ChildFailed, OSError):
            fail(cause_of(failure), 1)
        raise


def _find(error: BaseException, *kinds: type[Exception]) -> BaseException | None:
    if isinstance(error, ExceptionGroup):
        for each in error.exceptions:
            if found := _find(each, *kinds):
                return found
        return None
    return error if isinstance(error, kinds) else None


def stop_with_parent(pipe: int = 0) -> None:
    """SIGTERM follows once the parent's end of the pipe closes, as it does even if it is killed."""

    def wait() -> None:
        os.read(pipe, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=wait, daemon=True).start()


def run_until_stopped(work: Coroutine[Any, Any, None], is_daemon: bool = True) -> bool:
    """Run `work`, which SIGINT, SIGTERM or SIGHUP cancels. Returns whether it ran to its end.

    A daemon waits for room on a full disk.
    """

    async def main() -> bool:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
        task = asyncio.ensure_future(work)
        is_stopping = False  # Not `task.cancelling()`, which any time-out inside it also sets.

        def stop() -> None:
            nonlocal is_stopping
            if not is_stopping:  # A second signal must not cut the clean-up short.
                is_stopping = True
                task.cancel()

        for number in STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                asyncio.get_running_loop().add_signal_handler(number, stop)
                # The loop still hears of it. This runs even while a write holds the loop still.
                signal.signal(number, lambda *_: disk.hear_stop())
                signal.siginterrupt(number, False)
        try:
            with disk.waiting_for_room() if is_daemon else nullcontext():
                await task
        except asyncio.CancelledError as cancelled:
            if isinstance(cancelled.__context__, GaveUp):  # It had failed, and was cleaning up.
                raise cancelled.__context__ from None
            return False
        return True

    return asyncio.run(main())
