"""A command as `intellect_node` runs it. Its arguments are PROGRAM CALLER ARGUMENT...

CALLER is JSON, with the fields of `trainer.cli.runs.Caller`, or null.
"""

import json
import sys

from node.cli import app as node
from node.cli.command import run_app, stop_with_parent
from trainer.cli import app as trainer
from trainer.cli.runs import PythonCaller

if __name__ == "__main__":
    program, caller = sys.argv.pop(1), json.loads(sys.argv.pop(1))
    stop_with_parent()
    run_app(
        {"node": node.app, "trainer": trainer.app}[program], obj=caller and PythonCaller(**caller)
    )
