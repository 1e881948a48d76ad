"""A run's folder in the trainer's home, and how the same command finds it again."""

import os
import secrets
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import msgspec
from msgspec import UNSET
from msgspec.structs import replace

from node.errors import Refused, UserError
from node.protocol.envelope import Signed, verify
from node.protocol.fields import short
from node.protocol.run import Recipe, Run
from node.runtime.documents.stored import Damaged, read_json
from node.runtime.files import export_folder, write_atomically
from node.runtime.home import Home
from trainer.config import Config

_FILE = "run.json"


class _Stored(msgspec.Struct):
    """`started` only sorts runs."""

    # To pass it over would silently begin another run in place of this one.
    IF_DAMAGED: ClassVar[str] = (
        "restore it from a backup, or move its folder out of results/ to give up that run"
    )

    run: bytes
    seed: int
    started: float
    version: int = 1


@dataclass(frozen=True)
class Results:
    folder: Path
    run: Signed[Run]

    @property
    def description(self) -> Path:
        return self.folder / "description"

    @property
    def database(self) -> Path:
        return self.folder / "ledger.sqlite"

    def state(self, step: int) -> Path:
        return self.folder / f"state-{step}"

    def sync_state(self, step: int) -> None:
        """torch syncs a checkpoint's files, but not the folders that name them."""
        for folder in (self.state(step), self.folder):
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def drop_states_but(self, step: int) -> None:
        for folder in self.folder.glob("state-*"):
            if folder != self.state(step):
                shutil.rmtree(folder)


def open_results(
    home: Home, config: Config, recipe: Recipe, description: Path, fresh: bool
) -> Results:
    """The newest run of this config, or a new one. A resumed run keeps its own description."""
    rules, requires = config.pool, tuple(sorted({*config.pool.requires})) or UNSET
    body = Run(
        config.name, secrets.token_hex(32), recipe, rules.members_only, rules.needs, requires
    )
    for folder, stored, run in [] if fresh else _runs(home.path):
        is_ours = run.signer == home.key.public
        if is_ours and stored.seed == config.seed and _essence(run.body) == _essence(body):
            return Results(folder, run)
    run = home.key.sign(body)
    results = Results(home.path / "results" / short(run.digest), run)
    export_folder(description, results.description)
    stored = _Stored(run.raw, config.seed, time.time())
    write_atomically(results.folder / _FILE, msgspec.json.encode(stored))
    return results


def find_results(home: Path, run_id: str | None) -> Results:
    """The run whose id starts so, or the newest."""
    for folder, _, run in _runs(home):
        if run.digest.startswith(run_id or ""):
            return Results(folder, run)
    raise UserError(f"no run {run_id or 'at all'} was trained in {home}; pass the trainer's --home")


def _essence(run: Run) -> Run:
    """What a resume may not change. The model's small files vary with the transformers version."""
    recipe = run.recipe and replace(
        run.recipe, model=replace(run.recipe.model, config="", tokenizer="")
    )
    return replace(run, nonce="", recipe=recipe)


def _runs(home: Path) -> list[tuple[Path, _Stored, Signed[Run]]]:
    found = []
    for path in home.glob(f"results/*/{_FILE}"):
        if stored := read_json(path, _Stored):
            try:
                found.append((path.parent, stored, verify(stored.run, Run)))
            except Refused as refusal:
                raise Damaged(path, refusal, _Stored) from refusal
    return sorted(found, key=lambda each: -each[1].started)
