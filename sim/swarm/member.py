"""A daemon that ends with the simulator. Its arguments are PACKAGE BEHAVIOUR ARGUMENT..."""

import os
import runpy
import signal
import sys
import threading
from functools import partial

from node.cli.app import main
from sim.cheats.launch import start_behaviour


def _stop_with_parent() -> None:
    os.read(0, 1)  # Returns only once the simulator's end is closed, as it is even by kill -9.
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    package, behaviour = sys.argv.pop(1), sys.argv.pop(1)
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    if package == "node":
        main(partial(start_behaviour, behaviour))
    else:
        runpy.run_module(package, run_name="__main__")
