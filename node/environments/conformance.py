"""Made-up episodes, by which an owner learns that an environment cannot be repeated, and a node
that its copy is not the owner's."""

import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice, zip_longest
from typing import Any

from msgspec.structs import replace

from node.environments.env import Row
from node.environments.processes import Environment, EnvironmentFailed, opened
from node.environments.replies import read_reply
from node.environments.tool_calls import USUAL_FORMAT, written
from node.errors import UserError
from node.protocol.episodes import Episode, EpisodeCase, runs_code
from node.protocol.fields import digest_of
from node.protocol.tasks import ConformanceSuite
from node.rewards.conformance import differences_in_code
from node.rewards.plugins import Plugin
from node.runtime.child import ChildFailed
from node.runtime.excerpts import from_first_difference

_PLAYED, _KEPT, _AT_ONCE = 32, 8, 8
_REPLIES, _LONGEST_LINE = 6, 1000
# One that differs in more of its episodes would have nearly every group dropped.
_MOST_DIFFERING = 1 / 3
# So that an environment that only sometimes differs turns no node away.
_TRIES = 3
_VALUES: dict[str, Any] = {"integer": 1, "number": 1, "boolean": True, "array": [], "object": {}}


@dataclass(frozen=True)
class Tried:
    """`openings` are what the environment added to the prompts, and `warnings` are for the log."""

    trial: ConformanceSuite
    openings: list[str]
    warnings: list[str]


@dataclass(frozen=True)
class _Run:
    lines: tuple[str, ...]
    opening: str
    failure: str = ""


def make_trial(plugin: Plugin, episodes: Sequence[Episode], tools: Sequence[Row]) -> Tried:
    """Raises `UserError` if the environment fails every time, or mostly cannot be repeated."""
    played = islice(cycle(episodes), _KEPT if runs_code(plugin.name) else _PLAYED)
    cases = [_case(number, each, tools) for number, each in enumerate(played)]
    with opened(plugin, episodes[0].options) as one, opened(plugin, episodes[0].options) as other:
        imports = one.host.imports()
        # In the second, each has a twin beside it, as the samples of a group do.
        both = zip(cases, _run_all(one, cases, 1), _run_all(other, cases, 2), strict=True)
        runs = [*both]
    name = f"the environment {plugin.name}"
    failures = [f"{f}, {_on(case)}" for case, a, b in runs if (f := a.failure or b.failure)]
    whole = [(case, a, b) for case, a, b in runs if not (a.failure or b.failure)]
    differences = [
        f"{_difference(a.lines, b.lines)}, {_on(case)}" for case, a, b in whole if a != b
    ]
    if not whole:
        raise UserError(f"{name} failed in every trial: {failures[0]}")
    if len(differences) > _MOST_DIFFERING * len(whole):
        raise UserError(
            f"{name} is not repeatable, so no validator could check it: {differences[0]}. "
            "It may depend only on its seed, its row and the replies"
        )
    warnings = [
        f"{name} {what} in {len(found)} of {len(cases)} trials, which drops groups: {found[0]}"
        for what, found in (("failed", failures), ("gave two results", differences))
        if found
    ]
    kept = [replace(case, lines=a.lines) for case, a, b in whole if a == b][:_KEPT]
    openings = [run.opening for _, run, _ in runs]
    return Tried(replace(imports, episodes=tuple(kept)), openings, warnings)


def pass_trial(plugin: Plugin, trial: ConformanceSuite) -> None:
    """Raises `UserError` with what to put right."""
    if problem := next(_differences(plugin, trial), None):
        name = plugin.name
        raise UserError(f"declining the work, since the environment {name} differs: {problem}")


def _differences(plugin: Plugin, trial: ConformanceSuite) -> Iterator[str]:
    waiting, runs = [*(trial.episodes or ())], list[_Run]()
    with opened(plugin, waiting[0].episode.options if waiting else "{}") as environment:
        try:
            yield from differences_in_code(trial, environment.host.digests)
        except ChildFailed as error:
            yield f"it cannot be loaded: {error}"
        for _ in range(_TRIES):
            pairs = zip(waiting, _run_all(environment, waiting, 1), strict=True)
            wrong = [(case, run) for case, run in pairs if run.lines != case.lines]
            waiting, runs = [case for case, _ in wrong], [run for _, run in wrong]
    for case, run in zip(waiting, runs, strict=True):
        cause = run.failure or f"here and for the owner, {_difference(run.lines, case.lines)}"
        yield f"{cause}, {_on(case)}"


def _case(number: int, episode: Episode, tools: Sequence[Row]) -> EpisodeCase:
    """Replies that are likely to reach something, since they hold the row's cells."""
    row = json.loads(episode.row)
    cells = [str(v)[:_LONGEST_LINE] for k, v in row.items() if k != "prompt" and v is not None]
    texts = [*islice(cycle([*cells, "1", "2", "[3]"]), number, number + _REPLIES)]
    if tools:
        functions = [each["function"] for each in tools]
        chosen = zip(islice(cycle(functions), number, None), texts[: 2 * len(tools)], strict=False)
        replies = [written(each["name"], _arguments(each, text)) for each, text in chosen]
    else:
        replies = [f"<answer>{text}</answer>" if number % 2 else text for text in texts]
    bare = Episode(episode.environment, episode.options, episode.row, episode.timeout)
    if tools:
        bare = replace(bare, call_format=USUAL_FORMAT, tools=episode.tools)
    return EpisodeCase(bare, number, tuple(replies))


def _arguments(function: Row, text: str) -> Row:
    parameters = function.get("parameters", {}).get("properties", {})
    return {
        name: (each.get("enum") or [_VALUES.get(str(each.get("type")), text)])[0]
        for name, each in parameters.items()
    }


def _run_all(environment: Environment, cases: Sequence[EpisodeCase], samples: int) -> list[_Run]:
    with ThreadPoolExecutor(_AT_ONCE) as threads:
        return [*threads.map(partial(_run, environment, samples), cases)]


def _run(environment: Environment, samples: int, case: EpisodeCase) -> _Run:
    """As the last of these samples has it."""
    lines, opening, playing = [], "", [*range(samples)]
    try:
        with closing(environment.open(case.episode)) as session:
            opening = session.begin(samples, case.seed)[-1]
            lines.append(_line("its start", opening))
            for reply in case.replies:
                answers = session.answer(dict.fromkeys(playing, read_reply(reply, case.episode)))
                last = answers[-1]
                said = "\n".join(last.texts) if last else "(the end)"
                lines.append(_line(f"its answer to {reply!r:.100}", said))
                if not last:
                    break
                playing = [sample for sample, each in zip(playing, answers, strict=True) if each]
            outcome = session.end(playing)[-1]
            ending = f"{outcome.reward or 0:.5g} {outcome.attributes}"
            lines.append(_line("its reward", ending.strip()))
    except EnvironmentFailed as error:
        return _Run((), opening, str(error))
    return _Run(tuple(lines), opening)


def _line(what: str, text: str) -> str:
    rest = text[_LONGEST_LINE:]
    return f"{what}\n{text[:_LONGEST_LINE]}" + f"... {digest_of(rest.encode())[:12]}" * bool(rest)


def _difference(ours: Sequence[str], theirs: Sequence[str]) -> str:
    one, other = next(p for p in zip_longest(ours, theirs, fillvalue="") if p[0] != p[1])
    (what, _, first), (_, _, second) = one.partition("\n"), other.partition("\n")
    return "{} was {} and {}".format(what, *from_first_difference(first, second))


def _on(case: EpisodeCase) -> str:
    return f"with the seed {case.seed} and the row {case.episode.row:.200}"
