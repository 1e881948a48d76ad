"""A run's tasks, streamed from their sources into pages on disk. Only held-out ones are kept."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from node.environments.cases import record_env_suite
from node.errors import UserError
from node.protocol.episodes import Episode
from node.protocol.fields import Blob, KiB, encode
from node.protocol.pool import MAX_FILES_SIZE
from node.protocol.run import OWNER, Source
from node.protocol.tasks import (
    MAX_PROMPT_TOKENS,
    ConformanceSuite,
    Index,
    Page,
    Task,
    largest_group,
)
from node.rewards.capabilities import BUILT_IN, Capabilities
from node.rewards.cases import record_reward_suite
from trainer.config import Config, SourceConfig
from trainer.tasks.chat.format import ChatFormat
from trainer.tasks.environments import env_spec_of
from trainer.tasks.gold import GoldSample
from trainer.tasks.grading import who_grades
from trainer.tasks.prepared import Tasks, answers_beside
from trainer.tasks.problem import ProblemSet
from trainer.tasks.prompts import tokenise
from trainer.tasks.sampling import sampling_for, targets_for
from trainer.tasks.split import HeldOutSplit

_PAGE_SIZE = 256 * KiB
_WEIGHT_SCALE = 1 << 30
_CASES = 8
# An environment may add this to a prompt, beyond twice the most that it added in its cases.
_OPENING_TOKENS = 256


class _Section(NamedTuple):
    """The tasks that make one `Source`: those of a config's source that have the same grader."""

    source: int
    #: Of episodes, the label of their environment.
    grader: str


def prepare_tasks(
    config: Config,
    sets: Sequence[ProblemSet],
    chat: ChatFormat,
    context: int,
    capabilities: Capabilities,
    folder: Path,
) -> Tasks:
    """Writes every page and index to `folder`, named by its digest.

    `context` is the model's, in tokens. Where the owner grades, the pages have no answers, and the
    same with answers lie beside them.
    """
    folder.mkdir(exist_ok=True)
    with who_grades(config.tasks, sets, folder) as (by_owner, unread):
        return _prepare(config, unread, chat, context, capabilities, folder, by_owner)


def _prepare(
    config: Config,
    sets: Sequence[ProblemSet],
    chat: ChatFormat,
    context: int,
    capabilities: Capabilities,
    folder: Path,
    by_owner: bool,
) -> Tasks:
    sampling = sampling_for(config, sets, chat, context)
    targets = targets_for(config, sampling, chat)
    sentence = max((len(each.sentence) for each in targets), default=0)
    room = min(context - sampling.max_tokens, MAX_PROMPT_TOKENS)
    split = HeldOutSplit[_Section](config.tasks.held_out, config.seed, chat.template.is_dated)
    public = defaultdict[_Section, _PageWriter](lambda: _PageWriter(folder))
    private = defaultdict[_Section, _PageWriter](lambda: _PageWriter(answers_beside(folder)))

    def keep(tasks: Iterator[tuple[_Section, Task]]) -> None:
        for section, task in tasks:
            if by_owner:
                public[section].add(replace(task, answer="", opening=UNSET))
                private[section].add(task)
            else:
                public[section].add(task)

    longest = too_long = 0
    has_code = False
    golds = GoldSample(config.seed, capabilities)
    for number, problems in enumerate(sets):
        if not by_owner:
            _refuse_functions_beside_episodes(config.tasks.sources[number])
        env = env_spec_of(config.tasks.sources[number], capabilities)
        for problem, task in tokenise(problems.problems, chat, bool(targets), sampling.turns):
            length = len(task.prompt) + sentence
            if length > room:
                too_long += 1
                continue
            longest = max(longest, length)
            has_code = has_code or problem.grader == "code"
            golds.offer(problem)
            if by_owner:
                task = replace(task, answer=problem.grading_spec(number).as_answer())
            grader = OWNER if by_owner else problem.grader
            if episode := task.episode:
                row = env.as_it_reads(episode.row) if env and by_owner else episode.row
                task = replace(task, episode=replace(episode, grader=grader, row=row))
            section = _Section(number, episode.environment if episode else grader)
            keep(split.offer(section, problem, task))
    keep(split.trim())
    if not public:
        raise UserError(
            f"no prompt fits beside sampling.max_tokens = {sampling.max_tokens} "
            f"in the model's context of {context} tokens"
        )
    warnings, openings = _record_suites(config, public, capabilities)
    if openings:
        added = max(len(chat.tokenizer.tokenize(each)) for each in openings)
        longest = min(room, longest + 2 * added + _OPENING_TOKENS)
    if largest_group(sampling, longest) > MAX_FILES_SIZE:
        raise UserError(
            f"a group could exceed the {MAX_FILES_SIZE} bytes of a submission; "
            "lower sampling.group_size or sampling.max_tokens"
        )
    # The paper evaluates with its longest target.
    target = max(targets, key=lambda each: each.tokens, default=None)
    tasks = Tasks(
        sources=_sources(config, public, capabilities),
        held_out=[(section.grader, task.asking_for(target)) for section, task in split.held_out()],
        sampling=sampling,
        targets=targets,
        longest_prompt=longest,
        too_long=too_long,
        gold_report=[],
        answers=_sources(config, private, capabilities),
        has_code=has_code,
        is_dated=chat.template.is_dated,
    )
    refuse_to_run_code(config, capabilities, tasks)
    return dataclasses.replace(tasks, gold_report=golds.check() + warnings)


def _record_suites(
    config: Config, writers: dict[_Section, "_PageWriter"], capabilities: Capabilities
) -> tuple[list[str], list[str]]:
    """Give a conformance suite to each section whose plug-in runs on other machines.

    Returns warnings for the log, and the texts that environments added to prompts.
    """
    warnings: list[str] = []
    openings: list[str] = []
    for section, writer in writers.items():
        if env := env_spec_of(config.tasks.sources[section.source], capabilities):
            recorded = record_env_suite(env.plugin, writer.first_episodes, env.traits.tools)
            writer.suite = recorded.suite
            warnings += recorded.warnings
            openings += recorded.openings
        elif plugin := capabilities.plugin(section.grader):
            writer.suite, more = record_reward_suite(plugin, writer.first_answers)
            warnings += more
    return warnings, openings


def _refuse_functions_beside_episodes(source: SourceConfig) -> None:
    is_function = source.reward and source.reward not in (*BUILT_IN, "code")
    if source.environment_name and is_function:
        raise UserError('beside an environment, a reward function needs tasks.graded_by = "owner"')


def refuse_to_run_code(config: Config, capabilities: Capabilities, tasks: Tasks) -> None:
    """Where only other machines grade the code, the trainer needs no sandbox."""
    if capabilities.code:
        return
    if tasks.answers and tasks.has_code:
        raise UserError(
            "the tasks include code, which the owner would grade; pass --allow-code, or set "
            'tasks.graded_by = "worker", which hands every answer to the workers'
        )
    remedies = {
        "pool.own_validator = false": (
            config.pool.own_validator and any(each.reward == "code" for each in tasks.sources)
        ),
        "tasks.held_out = 0": any(grader == "code" for grader, _ in tasks.held_out),
    }
    if settings := [setting for setting, runs_code in remedies.items() if runs_code]:
        raise UserError(
            "the tasks include code, which the trainer would run too; pass --allow-code, "
            f"or leave that to other machines with {' and '.join(settings)}"
        )


class _PageWriter:
    """Writes the pages and the index of one `Source`. Its first tasks make conformance cases."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self.count = 0
        self.suite: ConformanceSuite | UnsetType = UNSET
        self.first_answers: list[str] = []
        self.first_episodes: list[Episode] = []
        self._folder = folder
        self._pages: list[tuple[int, Blob]] = []
        self._open: list[Task] = []
        self._size = 0

    def add(self, task: Task) -> None:
        self._open.append(task)
        self.count += 1
        if len(self.first_answers) < _CASES and len(task.answer) <= _PAGE_SIZE:
            self.first_answers.append(task.answer)
        self._size += 3 * len(task.prompt) + len(task.answer)
        if task.episode:
            size = len(encode(task.episode))
            self._size += size
            if not self.first_episodes or (len(self.first_episodes) < _CASES and size < _PAGE_SIZE):
                self.first_episodes.append(task.episode)
        if self._size >= _PAGE_SIZE:
            self._write_page()

    def close(self) -> Blob:
        if self._open:
            self._write_page()
        return self._write(Index(tuple(self._pages), conformance=self.suite))

    def _write_page(self) -> None:
        self._pages.append((self.count - len(self._open), self._write(Page(tuple(self._open)))))
        self._open = []
        self._size = 0

    def _write(self, body: Page | Index) -> Blob:
        data = encode(body)
        blob = Blob.of(data)
        (self._folder / blob.digest).write_bytes(data)
        return blob


def _sources(
    config: Config, writers: dict[_Section, _PageWriter], capabilities: Capabilities
) -> tuple[Source, ...]:
    """Close the writers. Without weights in the config, every task is as likely as any other."""
    weights = {}
    for section, writer in sorted(writers.items()):
        total = sum(each.count for other, each in writers.items() if other.source == section.source)
        source_weight = config.tasks.sources[section.source].weight or total
        weights[section] = source_weight * writer.count / total
    scale = _WEIGHT_SCALE / (sum(weights.values()) or 1)
    sources = []
    for section, weight in weights.items():
        writer = writers[section]
        plugin = capabilities.plugin(section.grader)
        source = Source(
            reward=section.grader,
            weight=max(1, round(weight * scale)),
            count=writer.count,
            index=writer.close(),
            package=plugin.package[:64] if plugin else "",
            has_environment=True if writer.first_episodes else UNSET,
        )
        sources.append(source)
    return tuple(sources)
