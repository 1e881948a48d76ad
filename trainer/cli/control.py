"""The owner's commands to a trainer that is running; see `trainer.service.control`."""

import http.client
import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from node.cli.command import HomeOption, JsonOption
from node.errors import UserError
from node.protocol.fields import short
from node.protocol.ledger import COUNTS
from node.runtime.home import default_home, is_in_use
from node.runtime.output import emit, print_table
from node.runtime.stored import read_json
from trainer.state.control_file import CONTROL_FILE, ControlFile

NodeArgument = Annotated[str, typer.Argument(help="A node's name, its key, or its key's start.")]


def add_commands(app: typer.Typer) -> None:
    for command in (nodes, logs, ban, pardon, widen, certify, restart):
        app.command()(command)
    helps = {
        "pause": "Open no slots and train no step, until 'resume'.",
        "resume": "Go on after 'pause'.",
        "stop": "End the run after the current step: save, write the model, and tell the nodes.",
    }
    for action, text in helps.items():
        app.command(action, help=text)(_of_the_run(action))


def nodes(home: HomeOption = None, as_json: JsonOption = False) -> None:
    """List the pool's members."""
    members = ask_trainer(home, "nodes")["nodes"]
    if as_json:
        for member in members:
            emit(True, "", **member)
        return
    columns = ["key", "name", "roles", "state", "trust", *COUNTS, "activity"]
    rows = [columns]
    for member in members:
        shown = member | {"key": short(member["key"]), "roles": "+".join(member["roles"])}
        rows.append([str(shown[name]) for name in columns])
    print_table(rows)


def logs(node: NodeArgument, home: HomeOption = None, as_json: JsonOption = False) -> None:
    """Print the recent log of a node that allows it."""
    for line in ask_trainer(home, "logs", node)["lines"]:
        emit(as_json, line, line=line)


def ban(node: NodeArgument, home: HomeOption = None, as_json: JsonOption = False) -> None:
    """Put a node out of the run, and throw out its waiting groups."""
    _do(home, "ban", node, as_json)


def pardon(node: NodeArgument, home: HomeOption = None, as_json: JsonOption = False) -> None:
    """Undo a slash or a ban. The ledger records it, and the node may be started again."""
    _do(home, "pardon", node, as_json)


def widen(node: NodeArgument, home: HomeOption = None, as_json: JsonOption = False) -> None:
    """Widen the run's thresholds for a node that failed its practice. Cheats gain that room too."""
    _do(home, "widen", node, as_json)


def certify(node: NodeArgument, home: HomeOption = None, as_json: JsonOption = False) -> None:
    """Trust a validator's verdicts as your own."""
    _do(home, "certify", node, as_json)


def restart(
    node: Annotated[str | None, typer.Argument(help="Default: every node.")] = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Have nodes start their engines and their work afresh."""
    _do(home, "restart", node, as_json)


def _of_the_run(action: str) -> Callable[..., None]:
    def command(home: HomeOption = None, as_json: JsonOption = False) -> None:
        _do(home, action, None, as_json)

    return command


def _do(home: Path | None, action: str, node: str | None, as_json: bool) -> None:
    ask_trainer(home, action, node)
    emit(as_json, f"Ordered: {action} {node or ''}".strip(), ordered=action, node=node)


def ask_trainer(home: Path | None, action: str, node: str | None = None) -> Any:
    home = (home or default_home("trainer")).expanduser()
    found = read_json(home / CONTROL_FILE, ControlFile) if is_in_use(home) else None
    if found is None:
        raise UserError(f"no trainer is running in {home}; pass its --home")
    # Not urllib, which would send the token through any proxy that the environment names.
    connection = http.client.HTTPConnection(found.url.removeprefix("http://"), timeout=60)
    headers = {"Authorization": f"Bearer {found.token}"}
    connection.request("POST", f"/v1/{action}", json.dumps({"node": node}), headers)
    response = connection.getresponse()
    if response.status != 200:
        raise UserError(response.read().decode(errors="replace"))
    return json.load(response)
