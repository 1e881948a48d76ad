"""The program of a child. Its arguments are the descriptors of its socket and of its vitals."""

import gc
import os
import signal
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection

from node.errors import Refused, Unavailable, UserError
from node.runtime.child.process import STOP_SIGNALS
from node.runtime.child.rpc import serve
from node.runtime.watchdog import join_vitals


class _Root:
    """What the parent calls: first `start`, and then the methods of `target`."""

    target: object

    def start(
        self, factory: Callable[..., object], arguments: tuple[object, ...], nice: int
    ) -> None:
        os.nice(nice)
        # Importing torch makes a million lasting objects, which the collector would walk often.
        gc.disable()
        try:
            self.target = factory(*arguments)
        finally:
            gc.freeze()
            gc.enable()


def _exit_with_parent() -> None:
    os.read(0, 1)  # Returns only once the parent's end is closed, as it is even by kill -9.
    os._exit(0)


def main() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    join_vitals(int(sys.argv[2]))
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        serve(Connection(int(sys.argv[1])), _Root(), foreseen=(UserError, Refused, Unavailable))
    except (EOFError, ConnectionError):
        os._exit(0)


if __name__ == "__main__":
    main()
