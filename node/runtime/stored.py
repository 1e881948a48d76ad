"""Reading the versioned JSON files of a home, and what becomes of one that is damaged."""

import logging
from pathlib import Path
from typing import TypeVar

import msgspec

from node.errors import UserError
from node.protocol.fields import MiB

#: The largest of these files has a few dozen kilobytes.
MAX_STORED_SIZE = 1 * MiB

S = TypeVar("S", bound=msgspec.Struct)

log = logging.getLogger(__name__)


class Damaged(UserError):
    """A file of ours that no release could have written."""

    def __init__(self, path: Path, cause: object, shape: type) -> None:
        advice = getattr(shape, "IF_DAMAGED", "restore it or move it away")
        super().__init__(f"{path} is damaged ({cause}); {advice}")
        self.cause = str(cause)


class _Version(msgspec.Struct):
    version: int


def read_json(path: Path, shape: type[S], version: int = 1) -> S | None:
    """The file, or None if it is absent. `shape.IF_DAMAGED` may tell the user what to do."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_STORED_SIZE + 1)
        if len(data) > MAX_STORED_SIZE:
            raise Damaged(path, f"it is over {MAX_STORED_SIZE // MiB} MiB", shape)
        found = msgspec.json.decode(data, type=_Version).version
        if found > version:
            raise UserError(f"{path} has format {found}, from a newer release; upgrade this one")
        return msgspec.json.decode(data, type=shape)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except RecursionError:
        raise Damaged(path, "it is nested too deeply", shape) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Damaged(path, error, shape) from error


def read_or_set_aside(path: Path, shape: type[S], version: int = 1) -> S | None:
    """As `read_json`, for a file that can be written anew. It needs the home's lock."""
    try:
        return read_json(path, shape, version)
    except Damaged as damage:
        aside = path.replace(path.with_name(f"{path.name}.damaged"))
        log.warning("%s was damaged (%s), and is written anew; see %s", path, damage.cause, aside)
        return None
