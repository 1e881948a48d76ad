"""An object that lives in a process of its own, which may be killed without harm to its owner.

Start with `handle.py`. `process.py` starts and watches the process, `__main__.py` runs in it,
`rpc.py` carries the calls between the two, and `turns.py` puts them in order. `family.py` knows
all the children of a process.
"""

from node.runtime.child.handle import ENVIRONMENT, SPINNING, START_TRIES, CannotStart, Child
from node.runtime.child.process import STOP_SIGNALS
from node.runtime.child.rpc import ChildFailed, ChildLost, ChildTimedOut

__all__ = [
    "ENVIRONMENT",
    "SPINNING",
    "START_TRIES",
    "STOP_SIGNALS",
    "CannotStart",
    "Child",
    "ChildFailed",
    "ChildLost",
    "ChildTimedOut",
]
