"""A run's diagnosis, as a caller in Python gets it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Diagnosis:
    """Why a run goes as it does, or how it ended. `docs/train.md` lists the causes."""

    cause: str
    level: Literal["fine", "waiting", "alarm"]
    summary: str
    figures: Mapping[str, float]
    details: Sequence[str]
    remedy: str
    #: What to run in a shell, if the remedy has a command.
    command: str

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> "Diagnosis":
        return cls(**{name: fields[name] for name in cls.__dataclass_fields__})

    def __str__(self) -> str:
        command = f"`{self.command}`" if self.command else ""
        return " ".join(filter(None, (self.summary, *self.details, self.remedy, command)))
