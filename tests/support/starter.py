"""For a child: an engine whose start, or whose work, goes wrong on request."""

import os

from node.runtime.watchdog import starting_engine


class Starter:
    def work(self, start, then="returns"):
        with starting_engine():
            _act(start)
        _act(then)


def _act(how):
    if how == "dies":
        os.kill(os.getpid(), 9)
    if how == "raises":
        raise RuntimeError("no kernel image")
