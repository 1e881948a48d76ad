"""What a run computes in. No torch, since `init` and `doctor` ask too."""

from contextlib import suppress
from pathlib import Path
from typing import Literal

from node.errors import UserError
from node.model.traits import is_known_to_overflow
from node.protocol.fields import MiB
from node.protocol.run import Precision
from node.runtime.hardware import computes_on_gpu
from node.runtime.nesting import parse_json
from node.runtime.reading import read_limited

#: The name of a random model of two small layers, for tests and first tries.
TINY_MODEL = "tiny"


def choose_precision(wanted: Precision | Literal["auto"], model: str | Path) -> Precision:
    """Of those that run at full speed here, `auto` is the one that leaves a cheat the least room.

    `model` is the model's folder, or failing that its name.
    """
    if wanted != "auto":
        return wanted
    if model == TINY_MODEL or not computes_on_gpu():
        return "fp32"
    kind = Path(model).name
    with suppress(UserError, ValueError, TypeError, KeyError):  # `start` reports a bad folder.
        kind = str(parse_json(read_limited(Path(model) / "config.json", 16 * MiB))["model_type"])
    return "bf16" if is_known_to_overflow(kind) else "fp16"
