"""A run's saved states: the commit, which the database names, and an earlier one to go back to."""

import asyncio
import shutil
from collections.abc import Callable
from pathlib import Path

from node.runtime.disk import require_room, wait_for_room
from node.runtime.files import sync
from trainer.state.database import Database
from trainer.state.results import Results

# A weight and Adam's two moments, in fp32.
_BYTES_A_PARAMETER = 12
# torch writes this last.
_LAST_FILE = ".metadata"


class Commits:
    """Writes saved states, and decides which of them stay.

    `save` has the learner write a state of so many `parameters` to a folder.
    """

    def __init__(
        self, results: Results, database: Database, save: Callable[[Path], None], parameters: int
    ) -> None:
        self._results = results
        self._database = database
        self._save = save
        self._size = _BYTES_A_PARAMETER * parameters
        self._written = saved = database.progress.saved
        states = self._states()
        for step in [n for n in states if n != saved and not (states[n] / _LAST_FILE).exists()]:
            shutil.rmtree(states.pop(step))
        # Step 0 is the starting model, which needs no folder.
        known_from = database.progress.slots_from
        self._earlier = max((n for n in states if known_from <= n < saved), default=None)
        # The last step whose weights are known to give a finite update.
        self._sound = -1

    @property
    def saved(self) -> int:
        return self._database.progress.saved

    def vouch_for(self, step: int) -> None:
        self._sound = step

    async def write(self, step: int) -> None:
        """Save, to count after `commit`. Weights that have yet to train displace none that have."""
        if step > self._written:
            if self._earlier is None or self.saved <= self._sound:
                self._earlier = self.saved
            await asyncio.to_thread(self._drop_others)
            await wait_for_room(lambda: asyncio.to_thread(self._write, step), self._results.folder)
            self._written = step

    async def commit(self) -> int | None:
        """The step that has been written since the last commit, if any."""
        step = self._written
        if step == self.saved:
            return None
        sync(self._results.metrics)  # No step is in the weights and not in the metrics.
        self._database.advance(saved=step, earliest=self._earlier)
        await asyncio.to_thread(self._drop_others)
        return step

    def go_back(self) -> None:
        """Return to the earlier state, unless the commit's weights have given a finite update."""
        if self.saved > self._sound and self._earlier is not None:
            self._database.advance(saved=self._earlier)
            self._written = self._earlier

    def _write(self, step: int) -> None:
        folder = self._results.state(step)
        require_room(folder.parent, self._size)
        try:
            self._save(folder)
            for each in (folder, folder.parent):  # torch syncs the files, but not their names.
                sync(each)
        except Exception:
            shutil.rmtree(folder, ignore_errors=True)
            raise

    def _drop_others(self) -> None:
        for step, folder in self._states().items():
            if step not in (self.saved, self._earlier):
                shutil.rmtree(folder)

    def _states(self) -> dict[int, Path]:
        named = ((p.name.removeprefix("state-"), p) for p in self._results.folder.glob("state-*"))
        return {int(step): path for step, path in named if step.isdecimal()}
