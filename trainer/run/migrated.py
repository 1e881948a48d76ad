"""How a config differs from a migrated run, which stored less than its whole origin.

It is needed until that run's next start. A run with no stored settings is known by its record.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from node.errors import Refused, UserError
from node.model.hub import is_folder, split_revision
from node.model.precision import TINY_MODEL
from node.protocol.fields import decode
from node.protocol.run import Recipe, is_plugin, recipe_of
from node.protocol.tasks import Index, Page, Task
from node.rewards.capabilities import Capabilities
from node.runtime.migration import digest_of_version_1
from trainer.config import Config
from trainer.run.changes import ROWS, Change, have_same_weights, other_model
from trainer.run.requested import Draft, RequestedRun
from trainer.state.results import Results
from trainer.tasks.origin import Traces

# The file through which `intellect_node.train` passes functions, whose versions have changed form.
_RELAYED = "relayed_rewards.py"


def changed_traces(
    requested: RequestedRun,
    results: Results,
    before: Config,
    config: Config,
    capabilities: Capabilities,
) -> list[Change]:
    """The changes from a run that has its settings, and one digest for all files but weights."""
    traces = results.origin.traces or Traces()
    contents = requested.contents(config)
    changes = []
    if _is_another_model(requested, before.model, config.model):
        changes.append(other_model(before.model, config.model))
    sources = contents.sources
    relayed = _relayed(capabilities)
    versions = {n: each for s in sources for n, each in s.plugins.items() if n not in relayed}
    if any(traces.versions.get(name, each) != each for name, each in versions.items()):
        changes.append(Change("reward", "the reward's code"))
    rewards: list[object] = [each.modules for each in sources if each.plugins]
    if before.tasks.graded_by == "owner":
        rewards = [(each.built_in, bool(each.plugins)) for each in sources]
    model = (recipe_of(results.run).model.name, contents.model)
    played = [each.environment_modules for each in sources if each.environment]
    rows = [each.rows for each in sources]
    digest = digest_of_version_1(results.origin.settings, traces.pool, model, rows, rewards, played)
    return changes if digest == traces.digest else [*changes, ROWS]


def not_compared(results: Results, capabilities: Capabilities) -> str | None:
    """What the run did not store, so that a change in it goes unseen."""
    if not results.origin.settings:
        return "its settings"
    if not results.origin.contents and _relayed(capabilities):
        return "its reward functions"
    return None


def _relayed(capabilities: Capabilities) -> set[str]:
    return {each.name for each in capabilities.plugins if f"/{_RELAYED}:" in each.target}


def _is_another_model(requested: RequestedRun, before: str, now: str) -> bool:
    """A model that is gone from its folder is taken to have been moved."""
    if split_revision(before)[0] == split_revision(now)[0]:
        return False
    if not is_folder(before) or now == TINY_MODEL:
        return True
    new = requested.files_of(now)
    with suppress(UserError):
        return Path(before).is_dir() and not have_same_weights(requested.files_of(before), new)
    return False


def changed_record(results: Results, config: Config) -> list[Change]:
    """The changes from a run with no settings. Its tasks count as changed until derived."""
    run = results.run.body
    recipe = recipe_of(results.run)
    sampling = config.sampling
    name = split_revision(config.model)[0]
    name = Path(name).name if is_folder(name) else name
    drawn = recipe.sampling
    pairs = {
        "name": (run.name, config.name),
        "seed": (results.seed, config.seed),
        "sampling.group_size": (drawn.group_size, sampling.group_size),
        "sampling.max_tokens": (drawn.max_tokens, sampling.max_tokens or drawn.max_tokens),
        "sampling.temperature": (drawn.temperature, sampling.temperature),
        "verification.eos_floor": (drawn.eos_floor, config.verification.eos_floor),
        "length.targets": ([each.tokens for each in recipe.targets], list(config.length.targets)),
    }
    if config.precision != "auto":
        pairs["precision"] = (recipe.precision, config.precision)
    changes = [
        Change("record", f"{key} ({old} -> {new})")
        for key, (old, new) in pairs.items()
        if old != new
    ]
    if keys := sorted({key for source in config.tasks.sources for key in source.later_keys}):
        changes.append(Change("record", ", ".join(f"tasks.{key}" for key in keys)))
    if name != recipe.model.name:
        changes.append(other_model(recipe.model.name, name))
    if (bool(recipe.lora), results.only_generates) != (bool(config.lora), config.generate_only):
        changes.append(Change("model", "lora or generate_only"))
    return [*changes, ROWS]


def had_these_tasks(home: Path, results: Results, draft: Draft) -> bool:
    """Whether a run whose rows were read by other rules had the ones that give this draft.

    If its pages are left, most of their prompts must recur. Where all are now worded otherwise,
    they must be as many, with much the same answers. A run that finished left only their count.
    """
    assert draft.run.recipe
    old = recipe_of(results.run)
    new = draft.run.recipe
    if _graders(old) != _graders(new):
        return False
    with suppress(OSError, Refused):
        prompts, answers = _hashes(home / "runs" / results.run.digest / "blobs", old)
        new_prompts, new_answers = _hashes(draft.pages, new)
        if 2 * len(set(prompts) & set(new_prompts)) > len(set(prompts)):
            return True
        recurring = (Counter(answers) & Counter(new_answers)).total()
        return len(answers) == len(new_answers) and 10 * recurring >= 7 * len(answers)
    return _count(old) == _count(new)


def _graders(recipe: Recipe) -> set[str]:
    """Rows may now go to another of the built-in graders, but not to another plug-in."""
    names = (each.reward for each in recipe.sources)
    return {name if is_plugin(name) or recipe.is_graded_by_owner else "" for name in names}


def _count(recipe: Recipe) -> int:
    return sum(each.count for each in recipe.sources)


def _hashes(folder: Path, recipe: Recipe) -> tuple[list[int], list[int]]:
    """The hashes of the prompts, and those of the answers."""
    pairs = [(hash(task.prompt), hash(task.answer)) for task in _tasks(folder, recipe)]
    return [prompt for prompt, _ in pairs], [answer for _, answer in pairs]


def _tasks(folder: Path, recipe: Recipe) -> Iterator[Task]:
    for source in recipe.sources:
        for _, page in decode((folder / source.index.digest).read_bytes(), Index).pages:
            yield from decode((folder / page.digest).read_bytes(), Page).tasks
