"""What a volunteer has chosen, which the home remembers, and `pause` and `resume`."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, ClassVar, Literal

import msgspec
import typer

from node.cli.command import HomeOption, JsonOption
from node.cli.options import EngineOptions, JoinOptions
from node.errors import UserError
from node.runtime.files import write_atomically
from node.runtime.home import default_home, is_in_use
from node.runtime.limits import PAUSE_FILE
from node.runtime.output import emit
from node.runtime.stored import read_json

_FILE = "choices.json"


@dataclass(frozen=True)
class VolunteerOptions:
    """The options with which a volunteer names a node and limits it."""

    name: Annotated[str | None, typer.Option(help="What the run's owner calls this node.")] = None
    follow: Annotated[
        str | None, typer.Option(metavar="OWNER", help="Stay with this key from run to run.")
    ] = None
    keep: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep each finished model in this folder.")
    ] = None
    threads: Annotated[
        int | None, typer.Option(min=1, max=4096, metavar="N", help="Cores for the whole node.")
    ] = None
    max_ram: Annotated[
        float | None, typer.Option(metavar="GB", help="Main memory for the whole node.")
    ] = None
    hours: Annotated[
        str | None, typer.Option(metavar="22:00-07:00", help="Work only then, by the local time.")
    ] = None
    priority: Annotated[
        Literal["low", "normal"] | None, typer.Option(help="Beside your own work. Default: low.")
    ] = None
    forget: Annotated[
        bool, typer.Option("--forget", help="Drop the name, owner and limits of earlier starts.")
    ] = False


class Preferences(msgspec.Struct):
    """What a home remembers of a volunteer's options, each under the option's name."""

    # To pass it over would lift the volunteer's limits.
    IF_DAMAGED: ClassVar[str] = "start with --forget, and give your name and limits again"

    name: str | None = None
    follow: str | None = None
    keep: str | None = None
    threads: Annotated[int, msgspec.Meta(ge=1, le=4096)] | None = None
    max_ram: float | None = None
    hours: str | None = None
    priority: Literal["low", "normal"] | None = None
    max_upload: float | None = None
    max_disk: float | None = None
    max_memory: float | None = None
    gpu_share: float | None = None
    device: str | None = None
    version: int = 1

    @classmethod
    def stored_in(cls, home: Path) -> "Preferences":
        return read_json(home / _FILE, cls) or cls()

    @classmethod
    def of(
        cls, own: VolunteerOptions, joining: JoinOptions, computing: EngineOptions
    ) -> "Preferences":
        """Those given, and for the rest, those that the home remembers."""
        given = vars(joining) | vars(computing) | vars(own)
        given["keep"] = own.keep and str(own.keep.expanduser().absolute())
        given["device"] = None if computing.device == "auto" else computing.device
        new = {name: given[name] for name in cls.__struct_fields__ if given.get(name) is not None}
        earlier = cls() if own.forget else cls.stored_in(joining.home_of("node").expanduser())
        preferences = msgspec.structs.replace(earlier, **new)
        name = preferences.name
        if name is not None and not (0 < len(name) <= 64 and name.isprintable()):
            raise UserError("--name takes 1 to 64 printable characters")
        if preferences.max_ram is not None and not 0.1 <= preferences.max_ram < math.inf:
            raise UserError("--max-ram takes a number of GB, such as 7.5")
        return preferences

    def store_in(self, home: Path) -> None:
        write_atomically(home / _FILE, msgspec.json.format(msgspec.json.encode(self)))

    def joining(self, options: JoinOptions) -> JoinOptions:
        return replace(options, max_upload=self.max_upload, max_disk=self.max_disk)

    def computing(self, options: EngineOptions) -> EngineOptions:
        return replace(
            options,
            device=self.device or "auto",
            max_memory=self.max_memory,
            gpu_share=self.gpu_share,
        )

    def given(self) -> dict[str, object]:
        values = msgspec.structs.asdict(self).items()
        return {name: value for name, value in values if value is not None and name != "version"}

    def flags(self) -> str:
        """The limits, as they would be typed."""
        values = {k: v for k, v in self.given().items() if k not in ("name", "follow")}
        return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in values.items())


def pause(home: HomeOption = None, as_json: JsonOption = False) -> None:
    """Have the node stop its work and give back its memory, until 'resume'."""
    path = _used(home) / PAUSE_FILE
    path.touch()
    later = "" if is_in_use(path.parent) else " It is not running, and will start paused."
    emit(as_json, f"Paused.{later}", paused=True)


def resume(home: HomeOption = None, as_json: JsonOption = False) -> None:
    """Go on after 'pause'."""
    (_used(home) / PAUSE_FILE).unlink(missing_ok=True)
    emit(as_json, "Resumed.", paused=False)


def _used(home: Path | None) -> Path:
    path = (home or default_home("node")).expanduser()
    if not (path / "key.json").exists():
        raise UserError(f"no node has run in {path}; pass its --home")
    return path
