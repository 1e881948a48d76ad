"""A command as `intellect_node` runs it. Its arguments are PROGRAM CALLER ARGUMENT...

CALLER is JSON, with the fields of `trainer.cli.runs.PythonCaller`, or null. A command that fails
ends with a line of JSON whose `event` is "failed", and whose `cause` is the message. Lines whose
`event` is "progress" have the `text` for the caller's live line.
"""

import json
import sys

from node.cli import app as node
from node.cli.command import run_app, stop_with_parent
from node.runtime.output import print_whole
from trainer.cli import app as trainer
from trainer.cli.runs import PythonCaller


def _tell_caller(cause: str) -> None:
    print(json.dumps({"event": "failed", "cause": cause}), flush=True)


def _tell_of_progress(text: str) -> None:
    print_whole(json.dumps({"event": "progress", "text": text}), sys.stdout)


if __name__ == "__main__":
    app = {"node": node.app, "trainer": trainer.app}[sys.argv.pop(1)]
    fields = json.loads(sys.argv.pop(1))
    stop_with_parent()
    run_app(
        app,
        show_failure=_tell_caller,
        show_progress=_tell_of_progress,
        obj=PythonCaller(**fields) if fields else None,
    )
