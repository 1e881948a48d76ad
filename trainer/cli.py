"""`intellect-trainer`. The heavy libraries are imported late, so that `--help` is quick."""

from pathlib import Path
from typing import Annotated

import typer

from node.command import (
    BootstrapOption,
    HomeOption,
    JsonOption,
    ListenOption,
    check_hex,
    emit,
    new_app,
    require_compute,
    run_app,
    run_until_stopped,
)
from node.errors import UserError
from node.files import write_atomically
from node.home import default_home
from node.joining import BlockOption, HttpsPortOption, MaxDiskOption, MaxUploadOption, joining_from
from trainer.config import BUILT_IN_TASKS, load_config
from trainer.template import DEFAULT_MODEL, render_config

app = new_app("Own a run: train with GRPO on the swarm's rollouts, and publish each policy.")


@app.command()
def init(
    path: Annotated[Path, typer.Argument(metavar="[RUN.toml]")] = Path("run.toml"),
    model: Annotated[
        str | None, typer.Option(help=f"A Hugging Face name or a folder. Default: {DEFAULT_MODEL}")
    ] = None,
    tasks: Annotated[str, typer.Option(help="lookup, tiny, or a JSONL file.")] = "lookup",
    as_json: JsonOption = False,
) -> None:
    """Write a commented config for a run that a laptop can train."""
    if path.exists():
        raise UserError(f"{path} exists already; name another file, or move this one away")
    name = tasks
    if tasks not in BUILT_IN_TASKS:
        file = Path(tasks).expanduser().resolve()
        if not file.is_file():
            raise UserError(f"the task file {tasks} does not exist")
        name, tasks = file.stem[:64], str(file)
    if model and Path(model).expanduser().is_dir():
        model = str(Path(model).expanduser().resolve())
    try:
        write_atomically(path, render_config(name, model, tasks).encode())
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from error
    emit(as_json, f"Wrote {path}. Next: intellect-trainer start {path}", config=str(path))


@app.command()
def start(
    path: Annotated[Path, typer.Argument(metavar="RUN.toml")],
    home: HomeOption = None,
    bootstrap: BootstrapOption = None,
    listen: ListenOption = None,
    https_port: HttpsPortOption = 0,
    max_upload: MaxUploadOption = None,
    max_disk: MaxDiskOption = None,
    block: BlockOption = None,
    as_json: JsonOption = False,
) -> None:
    """Announce a run, and train until it ends."""
    config = load_config(path)
    require_compute("the trainer")
    home = home or default_home("trainer")
    with joining_from(home, bootstrap, listen, https_port, max_upload, max_disk, block) as joining:
        from trainer.daemon import run_trainer

        run_until_stopped(run_trainer(joining, config, as_json))


@app.command()
def publish(
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    invite: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY", help="Serve only the nodes with these keys. Repeatable."),
    ] = None,
    home: HomeOption = None,
    bootstrap: BootstrapOption = None,
    listen: ListenOption = None,
    https_port: HttpsPortOption = 0,
    max_upload: MaxUploadOption = None,
    max_disk: MaxDiskOption = None,
    block: BlockOption = None,
    as_json: JsonOption = False,
) -> None:
    """Sign and serve each DIR/step_N/ model folder once it holds a file named 'stable'."""
    invited = [check_hex(key, "key") for key in invite or []]
    if not (folder := folder.expanduser().resolve()).is_dir():
        raise UserError(f"{folder} is not a folder")
    home = home or default_home("publisher")
    with joining_from(home, bootstrap, listen, https_port, max_upload, max_disk, block) as joining:
        from trainer.publish import run_publisher

        run_until_stopped(run_publisher(joining, folder, invited, as_json))


def main() -> None:
    run_app(app)
