"""The conformance cases of an environment: made-up replies, and all that it then says.

They also show its owner whether it can be repeated at all.
"""

import json
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import cycle, islice, zip_longest
from typing import Any

from msgspec.structs import replace

from node.environments.env import EnvFailed, Row
from node.environments.processes import EnvHostProcess, EnvWorkerProcess
from node.environments.replies import read_reply
from node.environments.tool_calls import USUAL_FORMAT, written
from node.errors import UserError
from node.protocol.episodes import Episode, EpisodeCase, runs_code
from node.protocol.fields import digest_of
from node.protocol.tasks import ConformanceSuite
from node.rewards.conformance import CaseResult, CaseRunner, check_conformance, record_cases
from node.rewards.plugins import Plugin
from node.runtime.excerpts import from_first_difference

_RECORDED = 32
_KEPT = 8
_AT_ONCE = 8
_REPLIES = 6
_LONGEST_LINE = 1000
# One that differs in more of its episodes would have nearly every group dropped.
_MOST_DIFFERING = 1 / 3
_VALUES: dict[str, Any] = {"integer": 1, "number": 1, "boolean": True, "array": [], "object": {}}


@dataclass(frozen=True)
class RecordedEnv:
    """An environment's suite, the `openings` that it added to prompts, and warnings for the log."""

    suite: ConformanceSuite
    openings: list[str]
    warnings: list[str]


def record_env_suite(
    plugin: Plugin, episodes: Sequence[Episode], tools: Sequence[Row]
) -> RecordedEnv:
    """Raises `UserError` if the environment fails every time, or mostly cannot be repeated."""
    count = _KEPT if runs_code(plugin.name) else _RECORDED
    cases = [_case(number, episodes[number % len(episodes)], tools) for number in range(count)]
    alone = _EnvCases(plugin, episodes[0].options, samples=1)
    # Here each has a twin beside it, as the samples of a group do.
    in_pairs = _EnvCases(plugin, episodes[0].options, samples=2)
    recording = record_cases(alone, in_pairs, cases)
    failures = list(recording.failures.values())
    differences = recording.differences
    if len(failures) == count:
        raise UserError(f"{alone.subject} failed in every case: {failures[0]}")
    if len(differences) > _MOST_DIFFERING * (count - len(failures)):
        raise UserError(
            f"{alone.subject} is not repeatable, so no validator could check it: {differences[0]}. "
            "It may depend only on its seed, its row and the replies"
        )
    warnings = [
        f"{alone.subject} {what} in {len(found)} of {count} cases, which drops groups: {found[0]}"
        for what, found in (("failed", failures), ("gave two results", differences))
        if found
    ]
    suite = replace(recording.imports, episodes=tuple(recording.agreed[:_KEPT]))
    return RecordedEnv(suite, alone.openings, warnings)


def check_env(plugin: Plugin, suite: ConformanceSuite) -> None:
    """Raises `UserError` if this copy of the environment is not the owner's."""
    cases = suite.episodes or ()
    options = cases[0].episode.options if cases else "{}"
    check_conformance(_EnvCases(plugin, options, samples=1), suite, cases)


def _case(number: int, episode: Episode, tools: Sequence[Row]) -> EpisodeCase:
    """Replies that are likely to reach something, since they hold the row's cells."""
    cells = [
        str(value)[:_LONGEST_LINE]
        for name, value in json.loads(episode.row).items()
        if name != "prompt" and value is not None
    ]
    texts = list(islice(cycle([*cells, "1", "2", "[3]"]), number, number + _REPLIES))
    bare = Episode(episode.environment, episode.options, episode.row, episode.timeout)
    if not tools:
        replies = [f"<answer>{text}</answer>" if number % 2 else text for text in texts]
        return EpisodeCase(bare, number, tuple(replies))
    functions = islice(cycle(each["function"] for each in tools), number, None)
    chosen = zip(functions, texts[: 2 * len(tools)], strict=False)
    calls = tuple(written(each["name"], _arguments(each, text)) for each, text in chosen)
    return EpisodeCase(replace(bare, call_format=USUAL_FORMAT, tools=episode.tools), number, calls)


def _arguments(function: Row, text: str) -> Row:
    parameters = function.get("parameters", {}).get("properties", {})
    return {
        name: each["enum"][0] if each.get("enum") else _VALUES.get(str(each.get("type")), text)
        for name, each in parameters.items()
    }


class _EnvCases(CaseRunner[EpisodeCase]):
    """Runs a case as a group of so many `samples`, and notes what the last of them is told."""

    # So that an environment that only sometimes differs turns no node away.
    tries = 3

    def __init__(self, plugin: Plugin, options: str, samples: int) -> None:
        self.subject = f"the environment {plugin.name}"
        #: What it has added to the prompts so far.
        self.openings: list[str] = []
        self._samples = samples
        self._process = EnvHostProcess(plugin, options)

    def close(self) -> None:
        self._process.close()

    def imports(self) -> ConformanceSuite:
        return self._process.host.imports()

    def digests(self, modules: Collection[str]) -> dict[str, tuple[str, str]]:
        return self._process.host.digests(modules)

    def run(self, cases: Sequence[EpisodeCase]) -> Iterator[CaseResult[EpisodeCase]]:
        with ThreadPoolExecutor(_AT_ONCE) as threads:
            return threads.map(self._attempt, cases)

    def difference(self, one: EpisodeCase, other: EpisodeCase) -> str | None:
        for line, other_line in zip_longest(one.lines, other.lines, fillvalue=""):
            if line != other_line:
                what, _, text = line.partition("\n")
                first, second = from_first_difference(text, other_line.partition("\n")[2])
                return f"{what} was {first} and {second}"
        return None

    def describe(self, case: EpisodeCase) -> str:
        return f"with the seed {case.seed} and the row {case.episode.row:.200}"

    def _attempt(self, case: EpisodeCase) -> CaseResult[EpisodeCase]:
        try:
            with closing(self._process.fork(case.episode)) as worker:
                return CaseResult(replace(case, lines=tuple(self._lines(worker, case))))
        except EnvFailed as error:
            return CaseResult(case, str(error))

    def _lines(self, worker: EnvWorkerProcess, case: EpisodeCase) -> Iterator[str]:
        opening = worker.begin(self._samples, case.seed)[-1]
        self.openings.append(opening)
        yield _line("its start", opening)
        running = list(range(self._samples))
        for reply in case.replies:
            responses = worker.answer(dict.fromkeys(running, read_reply(reply, case.episode)))
            last = responses[-1]
            said = "\n".join(last.texts) if last else "(the end)"
            yield _line(f"its answer to {reply!r:.100}", said)
            if not last:
                break
            running = [sample for sample, each in zip(running, responses, strict=True) if each]
        outcome = worker.end(running)[-1]
        yield _line("its reward", f"{outcome.reward or 0:.5g} {outcome.attributes}".strip())


def _line(what: str, text: str) -> str:
    """It is stored in the suite, so any change of its form would change the ids of runs."""
    line = f"{what}\n{text[:_LONGEST_LINE]}"
    if rest := text[_LONGEST_LINE:]:
        line += f"... {digest_of(rest.encode())[:12]}"
    return line
