"""`python -m sim.swarm.member PACKAGE COMPUTE ARGUMENT...`: a daemon that ends with the simulator."""

import importlib
import os
import signal
import sys
import threading


def _stop_with_parent() -> None:
    os.read(0, 1)  # Returns only once the simulator's end is closed, as it is even by kill -9.
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    package, compute = sys.argv.pop(1), sys.argv.pop(1)
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    main = importlib.import_module("bootstrap.cli" if package == "bootstrap" else f"{package}.cli.app").main
    if package == "node":
        main(compute)
    else:
        main()
