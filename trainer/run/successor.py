"""A run that takes over from another, whose record no longer says what is to be done."""

from contextlib import closing
from pathlib import Path

from msgspec.structs import replace

from node.protocol.run import Run, recipe_of
from node.runtime.folders import copy_file
from node.runtime.home import Home
from trainer.run.requested import Draft
from trainer.state.database import Database
from trainer.state.results import Results, create_results
from trainer.tasks.origin import Origin


def succeed(
    home: Home, earlier: Results, draft: Draft, origin: Origin, seed: int, is_unchanged: bool
) -> Results:
    """Makes the run that takes over from `earlier`, whose folder stays as it is.

    It has the other's weights, optimizer, step, metrics, members and bans, and a new ledger. Where
    the settings are unchanged, it also has its kept rollouts and checkpoints.
    """
    run, description = _fitting(earlier, draft)
    assert run.recipe
    old = recipe_of(earlier.run)
    new = run.recipe
    results = create_results(home, run, seed, description, succeeds=earlier)
    results = results.keep_tasks(origin, draft.tasks, draft.pages)
    taken = [earlier.start, earlier.metrics]
    if earlier.database.exists():
        with closing(Database(earlier.database)) as its, closing(Database(results.database)) as own:
            own.take_over(its)
            taken.append(earlier.state(own.progress.saved))
    if old.model == new.model:
        taken += [earlier.base, earlier.quantised]
    if (old.precision, old.sampling) == (new.precision, new.sampling):
        taken.append(earlier.folder / "thresholds.json")
    if is_unchanged:
        taken += [earlier.rollouts, earlier.checkpoints]
    for path in taken:
        _take(path, results.folder / path.name)
    return results.put_in_place()


def _fitting(earlier: Results, draft: Draft) -> tuple[Run, Path]:
    """The saved weights decide what the model is, as where a head was wrongly taken to be tied."""
    old = recipe_of(earlier.run)
    recipe = draft.run.recipe
    description = draft.description
    assert recipe
    if old.model.parameters != recipe.model.parameters:
        recipe = replace(recipe, model=old.model)
        description = earlier.description
    if earlier.continues:
        recipe = replace(recipe, lora=old.lora)
    return replace(draft.run, recipe=recipe), description


def _take(source: Path, target: Path) -> None:
    """Tensors and rollouts are never written to again, so both runs can share their bytes."""
    if source.is_dir():
        target.mkdir()
        for path in source.iterdir():
            _take(path, target / path.name)
    elif source.exists():
        copy_file(source, target, shares=source.suffix in (".distcp", ".safetensors", ".parquet"))
