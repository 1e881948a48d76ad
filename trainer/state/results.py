"""A run's folder in the trainer's home, and how the same command finds it again."""

import os
import secrets
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec import UNSET
from msgspec.structs import replace

from node.errors import UserError
from node.protocol.envelope import Signed, verify
from node.protocol.fields import short
from node.protocol.run import Recipe, Run
from node.runtime.files import export_folder, write_atomically
from node.runtime.home import Home, read_json
from trainer.config import Config

_FILE = "run.json"


class _Stored(msgspec.Struct):
    """`started` only sorts runs."""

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
    for folder, stored in [] if fresh else _runs(home.path):
        run = verify(stored.run, Run)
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
    for folder, stored in _runs(home):
        if (run := verify(stored.run, Run)).digest.startswith(run_id or ""):
            return Results(folder, run)
    raise UserError(f"no run {run_id or 'at all'} was trained in {home}; pass the trainer's --home")


def _essence(run: Run) -> Run:
    """What a resume may not change. The model's small files vary with the transformers version."""
    recipe = run.recipe and replace(
        run.recipe, model=replace(run.recipe.model, config="", tokenizer="")
    )
    return replace(run, nonce="", recipe=recipe)


def _runs(home: Path) -> list[tuple[Path, _Stored]]:
    paths = home.glob(f"results/*/{_FILE}")
    found = [(path.parent, stored) for path in paths if (stored := read_json(path, _Stored))]
    return sorted(found, key=lambda each: -each[1].started)
