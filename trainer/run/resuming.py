"""Which run a start means: a stored one, with the recipe and tasks that it has, or a new one.

A stored run is meant if nothing that bears on its result has changed. It is also meant if the owner
has only edited the reward in mid-run, or asks for it with `--resume`. It keeps its id while its
record still says what is to be done, and otherwise a successor takes over.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from node.errors import UserError
from node.model.precision import TINY_MODEL
from node.protocol.epochs import Epochs
from node.protocol.fields import short
from node.protocol.run import Recipe, Run, recipe_of
from node.rewards.capabilities import Capabilities
from node.runtime.home import Home
from trainer.config import Config
from trainer.run.changes import (
    ROWS,
    WEIGHTS,
    Change,
    as_words,
    changed_contents,
    changed_settings,
    other_model,
)
from trainer.run.migrated import changed_record, changed_traces, had_these_tasks, not_compared
from trainer.run.requested import Draft, RequestedRun, stored_config
from trainer.run.successor import succeed
from trainer.state.database import saved_step
from trainer.state.results import Results, create_results, find_results, stored_results
from trainer.tasks.origin import Origin
from trainer.tasks.prepare import refuse_to_run_code
from trainer.tasks.prepared import Tasks, answers_beside

if TYPE_CHECKING:
    from trainer.run.preparer import Preparer

_HASHES = "model-hashes.json"


@dataclass(frozen=True)
class RunOptions:
    """Which run the owner asks for. `stated` are the dotted keys that the config has."""

    config: Config
    capabilities: Capabilities
    stated: Collection[str] = ()
    fresh: bool = False
    resume: bool = False
    continue_from: str | None = None
    #: Whether no other machine can join.
    is_alone: bool = False


@dataclass(frozen=True)
class OpenedRun:
    """The run that was meant, with the `config` to go by. `news` says which it is, and why."""

    results: Results
    tasks: Tasks
    config: Config
    origin: Origin
    news: str
    #: Whether the news is more than that a run begins, or goes on as it was.
    is_notable: bool

    def note_start(self, home: Home, step: int) -> None:
        """Only now do changed settings count as the run's, so a failed start changes nothing."""
        self.results.keep_origin(self.origin)
        if step < self.config.steps:
            self.results.last_head.unlink(missing_ok=True)
        home.remember_run(self.results.run.digest)


def open_run(home: Home, options: RunOptions, preparer: "Preparer", scratch: Path) -> OpenedRun:
    """Find the run that a config means, or begin one. Its folder then has its pages of tasks."""
    requested = RequestedRun(options.config, options.stated, preparer, scratch, home.path / _HASHES)
    opened = _Chooser(home, options, requested).open()
    refuse_to_run_code(opened.config, options.capabilities, opened.tasks)
    return opened


class _Chooser:
    """Holds a config against the home's stored runs."""

    def __init__(self, home: Home, options: RunOptions, requested: RequestedRun) -> None:
        self._home = home
        self._options = options
        self._requested = requested
        self._source = (
            find_results(home.path, options.continue_from) if options.continue_from else None
        )
        ours = [each for each in stored_results(home.path) if each.run.signer == home.key.public]
        replaced = {each.succeeds for each in ours}
        # One that was migrated by way of a successor lives on in that.
        runs = [e for e in ours if e.origin.contents or e.run.digest not in replaced]
        #: The one that was started last, and then the newest first.
        self._runs = sorted(runs, key=lambda each: each.run.digest != home.run)

    def open(self) -> OpenedRun:
        source = self._source
        if source and (source.only_generates or not saved_step(source.database)):
            raise UserError(f"run {short(source.run.digest)} has saved no weights to continue from")
        runs = [] if self._options.fresh else [*self._with_the_same_start()]
        if self._options.resume and runs:
            return self._resume_regardless(runs[0])
        near = [(each, self._changes(each)) for each in runs if self._may_be(each)]
        for results, changes in sorted(near, key=lambda each: bool(each[1])):
            if not changes or self._mean_nothing(results, changes):
                return self._go_on(results, changes, is_unchanged=True)
        if near and self._is_edit(*near[0]):
            return self._go_on(*near[0], is_unchanged=False)
        return self._begin()

    def _with_the_same_start(self) -> Iterator[Results]:
        """A continued run that is under way needs its flag no more, but no other stands in."""
        for each in self._runs:
            if self._source:
                step = saved_step(self._source.database)
                if each.continues == self._source.run.digest and each.start_step in (0, step):
                    yield each
            elif not each.continues or self._options.resume or self._is_live(each):
                yield each

    def _is_live(self, results: Results) -> bool:
        """Whether it was started last, and was interrupted."""
        steps = results.origin.settings.get("steps", 0)
        has_ended = results.last_head.exists() or saved_step(results.database) >= steps
        return results is self._runs[0] and not has_ended

    def _may_be(self, results: Results) -> bool:
        """By the config alone, before any file is read or downloaded."""
        config, before = self._requested.as_meant_for(results), stored_config(results)
        changes = changed_settings(before, config) if before else changed_record(results, config)
        return all(each.kind in ("recipe", "reward") for each in changes)

    def _changes(self, results: Results, config: Config | None = None) -> list[Change]:
        config = config or self._requested.as_meant_for(results)
        before = stored_config(results)
        if not before:
            return changed_record(results, config)
        if contents := results.origin.contents:
            changes = changed_contents(contents, self._requested.contents(config))
            model = other_model(before.model, self._requested.pinned(config).model)
            changes = [model if each == WEIGHTS else each for each in changes]
        else:
            changes = changed_traces(
                self._requested, results, before, config, self._options.capabilities
            )
        return changes + changed_settings(before, config)

    def _mean_nothing(self, results: Results, changes: list[Change]) -> bool:
        """As where a file has other line ends, or `auto` has been written out."""
        if any(each.kind != "recipe" for each in changes):
            return False
        draft = self._draft(results)
        if _essence(draft.run.recipe) != _essence(recipe_of(results.run)):
            is_unread = not results.origin.settings
            return is_unread and had_these_tasks(self._home.path, results, draft)
        folders = (results.answers, answers_beside(draft.pages))
        old, new = ({path.name for path in each.glob("*")} for each in folders)
        held_out = (results.read_tasks() or draft.tasks).held_out
        return ROWS not in changes or (old, held_out) == (new, draft.tasks.held_out)

    def _is_edit(self, results: Results, changes: list[Change]) -> bool:
        """An owner who grades may change its functions, their weights and the answers."""
        kinds, recipe = {each.kind for each in changes}, recipe_of(results.run)
        if not (recipe.is_graded_by_owner and self._is_live(results)):
            return False
        return kinds == {"reward"} or (
            kinds <= {"reward", "recipe"}
            and _essence(self._draft(results).run.recipe) == _essence(recipe)
        )

    def _resume_regardless(self, results: Results) -> OpenedRun:
        changes, config = self._changes(results), self._options.config
        barred = [each for each in changes if each.kind == "model"]
        if config.model == TINY_MODEL and config.seed != results.seed:
            barred.append(Change("model", "the seed, which makes the model"))
        if barred:
            name = short(results.run.digest)
            raise UserError(
                f"--resume cannot go on with run {name}, since its saved weights do not fit what "
                f"has changed: {as_words(barred)}; leave out --resume to begin a new run"
            )
        is_unchanged = not changes or self._mean_nothing(results, changes)
        return self._go_on(results, changes, is_unchanged)

    def _draft(self, results: Results) -> Draft:
        """Where `auto` chose the run's precision, it is not to choose again."""
        was_auto = results.origin.settings.get("precision", "auto") == "auto"
        precision = recipe_of(results.run).precision if was_auto else None
        return self._requested.draft(
            self._requested.as_meant_for(results), results.began, precision
        )

    def _go_on(self, results: Results, changes: list[Change], is_unchanged: bool) -> OpenedRun:
        config = self._requested.as_meant_for(results)
        origin = self._requested.origin(config, results.origin.defaults, results.began)
        found, tasks = self._carried_on(results, changes, is_unchanged, config, origin)
        config, origin = _with_steps(config, origin, tasks)
        step = saved_step(found.database)
        what, notes = f"resuming run {short(results.run.digest)} at step {step}", []
        if found.folder != results.folder:
            what += f" as its successor {short(found.run.digest)}"
            is_corrected = is_unchanged and _is_announced_as(results.run.body, config)
            cause = (
                "was made by rules since corrected" if is_corrected else "names the old settings"
            )
            notes.append(
                f"its record {cause}, so the weights, optimizer, metrics, members and bans move to "
                "a new id, and earlier credit stays in the old ledger"
            )
        if not is_unchanged:
            notes.append(f"this has changed: {as_words(changes)}")
        if unknown := not_compared(results, self._options.capabilities):
            notes.append(f"{unknown} are not on record, so pass --fresh if these are others")
        if step > config.steps:
            notes.append(f"it is past step {config.steps} already; for fewer steps, pass --fresh")
        news = "; ".join([what, *(notes or ["nothing that bears on it has changed"])])
        return OpenedRun(found, tasks, self._requested.pinned(config), origin, news, bool(notes))

    def _carried_on(
        self,
        results: Results,
        changes: list[Change],
        is_unchanged: bool,
        config: Config,
        origin: Origin,
    ) -> tuple[Results, Tasks]:
        """The run itself, with its stored tasks if they still hold, or else its successor."""
        recipe = recipe_of(results.run)
        is_as_recorded = _is_announced_as(results.run.body, config)
        is_as_recorded &= (
            not recipe.epochs or recipe.epochs.batch == config.training.groups_per_step
        )
        is_as_recorded &= not (recipe.has_outdated_graders or recipe.has_outdated_episodes)
        unrecorded = {"training", "reward"} if recipe.is_graded_by_owner else {"training"}
        are_tasks_right = is_as_recorded and all(each.kind in unrecorded for each in changes)
        # An earlier release may have misread the rows or the template, so those are read once more.
        are_tasks_right &= results.origin.contents is not None
        if are_tasks_right and (tasks := results.read_tasks()):
            return results, tasks
        draft = self._draft(results)
        if is_as_recorded and _essence(draft.run.recipe) == _essence(recipe):
            return results.keep_tasks(origin, draft.tasks, draft.pages), draft.tasks
        if are_tasks_right and not self._options.resume:
            raise UserError(
                f"the tasks in {results.folder} are damaged, and this config no longer gives the "
                "same; restore the folder from a backup, go on with these tasks with --resume, "
                "or begin another run with --fresh"
            )
        return succeed(self._home, results, draft, origin, config.seed, is_unchanged), draft.tasks

    def _begin(self) -> OpenedRun:
        config, source = self._options.config, self._source
        now = datetime.now()
        draft, origin = self._requested.draft(config, now), self._requested.origin(config, {}, now)
        config, origin = _with_steps(config, origin, draft.tasks)
        run = _continuing(draft.run, source) if source else draft.run
        last = self._runs[0] if self._runs else None
        why = self._why_not(last) if last else ""
        continues = (source.run.digest, saved_step(source.database)) if source else ("", 0)
        results = create_results(
            self._home, run, config.seed, draft.description, continues, config.generate_only
        )
        results = results.keep_tasks(origin, draft.tasks, draft.pages).put_in_place()
        news = f"a new run begins, {short(results.run.digest)}{why}"
        config = self._requested.pinned(config)
        return OpenedRun(results, draft.tasks, config, origin, news, bool(last))

    def _why_not(self, last: Results) -> str:
        config = self._requested.as_meant_for(last)
        # Its revision of the model would be downloaded for nothing.
        changes = self._changes(last, replace(config, model=self._options.config.model))
        if last.continues != (self._source.run.digest if self._source else ""):
            changes.insert(0, Change("model", "the run to continue from"))
        why = f"this has changed: {as_words(changes)}" if changes else "nothing has changed"
        return f", in the place of {short(last.run.digest)}; {why}"


def _with_steps(config: Config, origin: Origin, tasks: Tasks) -> tuple[Config, Origin]:
    """A run ends after its `steps` or its `epochs`, whichever come first."""
    if not config.epochs:
        return config, origin
    count = sum(each.count for each in tasks.sources)
    steps = math.ceil(config.epochs * Epochs(config.training.groups_per_step).steps_in_one(count))
    steps = min(steps, config.steps or steps)
    return replace(config, steps=steps), replace(
        origin, settings=origin.settings | {"steps": steps}
    )


def _is_announced_as(run: Run, config: Config) -> bool:
    """The record tells nodes these three beside the recipe."""
    requested = (config.name, config.pool.needs, config.pool.members_only)
    return (run.name, run.needs, run.members_only) == requested


def _continuing(run: Run, source: Results) -> Run:
    """An adapter's base is then no model that a hub has."""
    assert run.recipe
    old, new = recipe_of(source.run).model, run.recipe.model
    if (old.parameters, old.vocabulary, old.width) != (new.parameters, new.vocabulary, new.width):
        raise UserError(f"that run trained {old.name}, which has another shape than {new.name}")
    lora = run.recipe.lora
    return replace(run, recipe=replace(run.recipe, lora=lora and replace(lora, base="")))


def _essence(recipe: Recipe | None) -> Recipe:
    """Without where the model lies, and its small files, which vary with transformers' version."""
    assert recipe
    model = replace(recipe.model, name="", config="", tokenizer="")
    return replace(recipe, model=model, lora=recipe.lora and replace(recipe.lora, base=""))
