"""A command as `intellect_node` runs it. Its arguments are PROGRAM TASKS ARGUMENT...

TASKS is JSON, with the keys of `[tasks]` that take the place of the config's.
"""

import json
import sys

from node.cli import app as node
from node.cli.command import run_app, stop_with_parent
from trainer.cli import app as trainer

if __name__ == "__main__":
    program, tasks = sys.argv.pop(1), json.loads(sys.argv.pop(1))
    stop_with_parent()
    run_app({"node": node.app, "trainer": trainer.app}[program], obj=tasks)
