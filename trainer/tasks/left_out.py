"""The rows of a source that are no tasks. None is left out in silence."""

from collections import Counter

from node.errors import UserError
from node.runtime.logs import warn_once
from trainer.tasks.cells import Unearnable, Unusable

_MAX_CAUSES = 16
_MAX_PLACES = 10
# A source that opens with so many unearnable rows is refused without being read to its end.
_MAX_OPENING = 1000
_OTHER_CAUSES = "of other such causes"


class LeftOut:
    """Counts rows by cause. If half cannot be earned, the source is misread, and is refused."""

    def __init__(self) -> None:
        self._counts = Counter[str]()
        self._places: dict[str, list[str]] = {}
        self._unearnable = 0
        self._first_unearnable = ""

    def add(self, place: str, why: Unearnable | Unusable, kept: int) -> None:
        """Leave out a row, after `kept` others have been tasks."""
        is_listed = str(why) in self._counts or len(self._counts) < _MAX_CAUSES
        cause = str(why) if is_listed else _OTHER_CAUSES
        self._counts[cause] += 1
        if self._counts[cause] <= _MAX_PLACES:
            self._places.setdefault(cause, []).append(place)
        if isinstance(why, Unearnable):
            self._unearnable += 1
            self._first_unearnable = self._first_unearnable or f"{place}: {why}"
            if not kept and self._unearnable == _MAX_OPENING:
                raise UserError(self._first_unearnable)

    def report(self, kept: int) -> None:
        if self._unearnable >= max(1, kept):
            share = f" ({self._unearnable} of {kept + self._counts.total()} rows cannot be earned)"
            raise UserError(self._first_unearnable + (share if kept else ""))
        for cause, (first, *others) in self._places.items():
            named = [each.rpartition(", ")[2] for each in others]
            if unnamed := self._counts[cause] - len(others) - 1:
                named.append(f"{unnamed} more")
            also = f", as {'are' if named[1:] else 'is'} {', '.join(named)}" if named else ""
            warn_once(f"{first}: left out{also}, because {cause}")
