"""How a node learns, before it works, that its copy of a plug-in is not the owner's.

The trial lies in the index of a source's tasks, which the signed run pins.
"""

import json
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from node.errors import UserError
from node.protocol.run import rewards_agree
from node.protocol.tasks import ConformanceSuite, RewardCase
from node.rewards.calling import PLUGIN_SECONDS, Functions, RewardCall, TrainerState
from node.rewards.imports import version_of
from node.rewards.plugins import Plugin
from node.rewards.scores import RewardFailed
from node.runtime.child import Child, ChildFailed

_TEXTS, _LONGEST_TEXT = 8, 2000


def imports_in(plugins: Sequence[Plugin]) -> ConformanceSuite:
    try:
        with Child(Functions, tuple(plugins), timeout=PLUGIN_SECONDS) as child:
            return child.remote.imports()
    except ChildFailed as error:
        raise UserError(f"cannot load the plug-in {plugins[0].target}: {error}") from error


def make_trial(plugin: Plugin, rows: Sequence[str]) -> tuple[ConformanceSuite, bool]:
    """And whether a second process gave the same rewards. Cases on which it did not are left out.

    Raises `UserError` if it fails even on the simplest completion.
    """
    cases = [RewardCase(row, ("1",), ()) for row in rows[:1]] + [
        RewardCase(r, _texts_for(r), ()) for r in rows
    ]
    first, second = ([*_play(plugin, cases)] for _ in range(2))
    if first and isinstance(first[0], Exception):
        raise UserError(f"the reward {first[0]}, on the completion '1' and the row {rows[0]:.300}")
    played = [
        (replace(case, rewards=ours), _agree(ours, again))
        for case, ours, again in zip(cases, first, second, strict=True)
        if isinstance(ours, tuple) and isinstance(again, tuple)
    ]
    kept = tuple(case for case, agrees in played if agrees)
    return replace(imports_in([plugin]), cases=kept), len(kept) == len(played)


def _texts_for(row: str) -> tuple[str, ...]:
    """Completions that are likely to earn different rewards, since some hold a cell of the row."""
    cells = [
        str(value)[:_LONGEST_TEXT] for key, value in json.loads(row).items() if key != "prompt"
    ]
    frames = ("{}", "<think>So.</think>\n<answer>\\boxed{{{}}}</answer>")
    return ("1", "I do not know.", *(f.format(cell) for cell in cells for f in frames))[:_TEXTS]


def pass_trial(plugin: Plugin, trial: ConformanceSuite) -> None:
    """Raises `UserError` with what to put right."""
    if problem := next(_differences(plugin, trial), None):
        raise UserError(f"declining the work, since the reward {plugin.name} differs: {problem}")


def differences_in_code(
    trial: ConformanceSuite, digests: Callable[[list[str]], dict[str, tuple[str, str]]]
) -> Iterator[str]:
    """`digests` asks a process that has loaded the plug-in."""
    for package, version in trial.packages.items():
        installed = version_of(package)
        if installed != version:
            yield f"the owner has {package}=={version}, and this node {installed or 'none'}"
    found = digests([*trial.modules])
    for name, digest in trial.modules.items():
        path, own = found.get(name, (f"{name.replace('.', '/')}.py", None))
        if own != digest:
            state = "is not the owner's copy" if own else "is missing"
            yield f"{path} {state}; ask for the one with SHA-256 {digest[:12]}..."


def _differences(plugin: Plugin, trial: ConformanceSuite) -> Iterator[str]:
    with Child(Functions, (plugin,), timeout=PLUGIN_SECONDS) as child:
        try:
            yield from differences_in_code(trial, child.remote.digests)
            for case in trial.cases:
                rewards = _rewards(child.remote, case)
                if not _agree(rewards, case.rewards):
                    yield (
                        f"{plugin.target} gives {rewards} where the owner's gave {case.rewards}, "
                        f"on the row {case.answer:.200}; compare the files that it reads"
                    )
        except (ChildFailed, RewardFailed) as error:
            yield f"it fails on one of the owner's cases: {error}"


def _play(plugin: Plugin, cases: Sequence[RewardCase]) -> Iterator[tuple[float, ...] | Exception]:
    with Child(Functions, (plugin,), timeout=PLUGIN_SECONDS) as child:
        for case in cases:
            try:
                yield _rewards(child.remote, case)
            except (ChildFailed, RewardFailed) as error:
                yield error


def _rewards(functions: Functions, case: RewardCase) -> tuple[float, ...]:
    """Only to compare two copies by. Nothing is trained on the 0 that stands for no score."""
    tokens = [[0] * len(text.split()) for text in case.texts]
    (rewards,) = functions.call(
        RewardCall(case.answer, case.texts, tokens, TrainerState())
    ).rewards.values()
    return tuple(each or 0.0 for each in rewards)


def _agree(ours: Sequence[float], theirs: Sequence[float]) -> bool:
    return all(map(rewards_agree, ours, theirs))
