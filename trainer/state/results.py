"""A run's folder in the trainer's home."""

import shutil
import time
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import ClassVar

import msgspec
from msgspec.structs import replace

from node.errors import Refused, UserError
from node.protocol.envelope import Signed, verify
from node.protocol.fields import MiB, decode, digest_of, encode, short
from node.protocol.run import Run, Source, recipe_of
from node.protocol.tasks import Index, Task
from node.runtime.files import hash_file, sync, write_atomically
from node.runtime.folders import export_folder
from node.runtime.home import Home, bring_up_to_date, remembered_run
from node.runtime.stored import MAX_STORED_SIZE, Damaged, read_json
from trainer.model.lora_spec import LoraSpec
from trainer.tasks.origin import Origin
from trainer.tasks.prepared import Tasks, answers_beside

_FILE = "run.json"
_HELD_OUT = "held-out.msgpack"
_VERSION = 2
# Where a run's folder is put together, so that it appears whole or not at all.
_PARTIAL = ".partial"


class _StoredRun(msgspec.Struct):
    """What `run.json` holds. `started` only sorts runs. `held_out` is the digest of that file."""

    # To pass it over would silently begin another run in place of this one.
    IF_DAMAGED: ClassVar[str] = (
        "restore it from a backup, or move its folder out of results/ to give up that run"
    )

    run: bytes
    seed: int
    started: float
    version: int = _VERSION
    origin: Origin = Origin()
    held_out: str = ""
    continues: str = ""
    start_step: int = 0
    succeeds: str = ""
    only_generates: bool = False


class _HeldOut(msgspec.Struct):
    """What `Tasks` has beyond the recipe."""

    tasks: list[tuple[str, Task]]
    too_long: int
    gold_report: list[str]
    answers: tuple[Source, ...] = ()
    has_code: bool = False


@dataclass(frozen=True)
class Results:
    """A run's folder: where each of its files lies, and what `run.json` says of it."""

    folder: Path
    run: Signed[Run]
    _stored: _StoredRun

    @property
    def seed(self) -> int:
        return self._stored.seed

    @property
    def origin(self) -> Origin:
        """That of the config which last started it."""
        return self._stored.origin

    @property
    def started(self) -> float:
        return self._stored.started

    @property
    def began(self) -> datetime:
        """By the local clock. A successor has that of the run which it took over from."""
        return self.origin.began or datetime.fromtimestamp(self.started)

    @property
    def continues(self) -> str:
        """The id of the run whose weights it began with, or else empty."""
        return self._stored.continues

    @property
    def start_step(self) -> int:
        """The step of the run that it `continues`, or 0 if that is not known."""
        return self._stored.start_step

    @property
    def succeeds(self) -> str:
        """The id of the run that it took over from, or else empty."""
        return self._stored.succeeds

    @property
    def only_generates(self) -> bool:
        return self._stored.only_generates

    @property
    def pages(self) -> Path:
        """Every page and index of tasks that the recipe names, each under its digest."""
        return self.folder / "pages"

    @property
    def answers(self) -> Path:
        """Where the owner grades, the same pages with their answers."""
        return answers_beside(self.pages)

    @property
    def description(self) -> Path:
        return self.folder / "description"

    @property
    def base(self) -> Path:
        """Of a LoRA run."""
        return self.folder / "base"

    @property
    def quantised(self) -> Path:
        """The same in 4 bits, if the run publishes those."""
        return self.folder / "base-int4"

    @property
    def lora_spec(self) -> LoraSpec | None:
        recipe = recipe_of(self.run)
        quantised = self.quantised if recipe.model.quantization else None
        return LoraSpec(recipe.lora, self.base, quantised) if recipe.lora else None

    @property
    def start(self) -> Path:
        """The weights that it began with, if it `continues` another run."""
        return self.folder / "start"

    @property
    def rollouts(self) -> Path:
        return self.folder / "rollouts"

    @property
    def checkpoints(self) -> Path:
        return self.folder / "checkpoints"

    @property
    def metrics(self) -> Path:
        return self.folder / "metrics.jsonl"

    @property
    def last_head(self) -> Path:
        """Where its final head lies, once it has finished."""
        return self.folder / "head"

    @property
    def database(self) -> Path:
        return self.folder / "ledger.sqlite"

    def keep_tasks(self, origin: Origin, tasks: Tasks, pages: Path) -> "Results":
        """From now on a config of this origin resumes the run, and nothing is derived again."""
        export_folder(pages, self.pages)
        if tasks.answers:
            export_folder(answers_beside(pages), self.answers)
        held_out = encode(
            _HeldOut(
                tasks.held_out, tasks.too_long, tasks.gold_report, tasks.answers, tasks.has_code
            )
        )
        write_atomically(self.folder / _HELD_OUT, held_out)
        stored = replace(self._stored, origin=origin, held_out=digest_of(held_out))
        return self._keep(stored)

    def keep_origin(self, origin: Origin) -> "Results":
        return self._keep(replace(self._stored, origin=origin))

    def _keep(self, stored: _StoredRun) -> "Results":
        data = msgspec.json.encode(stored)
        if len(data) > MAX_STORED_SIZE:
            raise UserError(f"the config's settings take over {MAX_STORED_SIZE // MiB} MiB")
        write_atomically(self.folder / _FILE, data)
        return Results(self.folder, self.run, stored)

    def put_in_place(self) -> "Results":
        """Gives a folder from `create_results` its name. No other code sees it until then."""
        for path in (*self.folder.rglob("*"), self.folder):
            sync(path)
        folder = self.folder.rename(self.folder.with_name(short(self.run.digest)))
        sync(folder.parent)
        return Results(folder, self.run, self._stored)

    def read_tasks(self) -> Tasks | None:
        """The run's tasks, or None unless all that `keep_tasks` wrote is there, and sound."""
        recipe = recipe_of(self.run)
        try:
            kept = decode(_read_sound(self.folder / _HELD_OUT, self._stored.held_out), _HeldOut)
            for folder, sources in ((self.pages, recipe.sources), (self.answers, kept.answers)):
                for index in (source.index.digest for source in sources):
                    for _, page in decode(_read_sound(folder / index, index), Index).pages:
                        _read_sound(folder / page.digest, page.digest)
        except (OSError, Refused):
            return None
        return Tasks(
            sources=recipe.sources,
            held_out=kept.tasks,
            sampling=recipe.sampling,
            targets=recipe.targets,
            longest_prompt=recipe.longest_prompt,
            too_long=kept.too_long,
            gold_report=kept.gold_report,
            answers=kept.answers,
            has_code=kept.has_code,
        )

    def state(self, step: int) -> Path:
        return self.folder / f"state-{step}"


def create_results(
    home: Home,
    body: Run,
    seed: int,
    description: Path,
    continues: tuple[str, int] = ("", 0),
    only_generates: bool = False,
    succeeds: Results | None = None,
) -> Results:
    """A new run's folder.

    It is to be filled, and then `put_in_place`. `continues` is a run's id and its step.
    """
    run = home.key.sign(body)
    stored = _StoredRun(run.raw, seed, time.time(), only_generates=only_generates)
    stored.continues, stored.start_step = continues
    if succeeds:
        stored = replace(succeeds._stored, run=run.raw, seed=seed, started=stored.started)
        stored.succeeds = succeeds.run.digest
    folder = home.path / "results" / _PARTIAL
    shutil.rmtree(folder, ignore_errors=True)
    results = Results(folder, run, stored)
    export_folder(description, results.description)
    return results


def find_results(home: Path, run_id: str | None) -> Results:
    """The run whose id starts so, or the one that was started last."""
    start = (run_id or "").strip().lower()
    found = [each for each in stored_results(home) if each.run.digest.startswith(start)]
    if start and len(found) > 1:
        raise UserError(f"{len(found)} runs have an id that starts with {start}; give more of it")
    if found:
        last = remembered_run(home)
        return next((each for each in found if each.run.digest == last), found[0])
    raise UserError(f"no run {run_id or 'at all'} was trained in {home}; pass the trainer's --home")


def stored_results(home: Path) -> list[Results]:
    """The runs of a home, the newest first."""
    bring_up_to_date(home)
    found = []
    for path in home.glob(f"results/*/{_FILE}"):
        if path.parent.name == _PARTIAL:
            continue
        if stored := read_json(path, _StoredRun, _VERSION):
            try:
                found.append(Results(path.parent, verify(stored.run, Run), stored))
            except Refused as refusal:
                raise Damaged(path, refusal, _StoredRun) from refusal
    return sorted(found, key=lambda each: -each.started)


def _read_sound(path: Path, digest: str) -> bytes:
    if hash_file(path) != digest:
        raise Refused("wrong-file", f"{path} does not have its digest")
    return path.read_bytes()
