"""A run's tasks, streamed from their sources into pages on disk. Only held-out ones are kept."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from node.environments.cases import record_env_suite
from node.errors import UserError
from node.protocol.episodes import Episode
from node.protocol.fields import Blob, KiB, encode
from node.protocol.pool import MAX_FILES_SIZE
from node.protocol.run import OWNER, Sampling, Source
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
from trainer.tasks.problem import Problem, ProblemSet
from trainer.tasks.prompts import tokenise
from trainer.tasks.sampling import sampling_for, targets_for
from trainer.tasks.sources import load_problems
from trainer.tasks.split import HeldOutSplit

_PAGE_SIZE = 256 * KiB
_WEIGHT_SCALE = 1 << 30
_CASES = 8
# They are all held in memory, and every evaluation generates them.
_MAX_VALIDATION = 20_000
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
    validation = config.tasks.validation_source
    count = 0 if validation else config.tasks.held_out
    split = HeldOutSplit[_Section](count, config.seed, chat.template.is_dated)
    public = defaultdict[_Section, _PageWriter](lambda: _PageWriter(folder))
    private = defaultdict[_Section, _PageWriter](lambda: _PageWriter(answers_beside(folder)))

    def keep(tasks: Iterator[tuple[_Section, Task]]) -> None:
        for section, task in tasks:
            if by_owner:
                public[section].add(replace(task, answer="", opening=UNSET))
                private[section].add(task)
            else:
                public[section].add(task)

    reader = _TaskReader(config, chat, capabilities, by_owner, sampling.turns, sentence, room)
    for number, problems in enumerate(sets):
        if not by_owner:
            _refuse_functions_beside_episodes(config.tasks.sources[number])
        for each in reader.tasks(number, problems):
            keep(split.offer(*each))
    keep(split.trim())
    if not public:
        raise UserError(f"no prompt fits {_limit_in_words(config, sampling, context)}")
    held_out = split.held_out()
    if validation:
        problems = load_problems(validation, config.seed, capabilities, by_owner)
        found = islice(reader.tasks(0, problems), _MAX_VALIDATION + 1)
        held_out = [(section, task) for section, _, task in found]
        if not 0 < len(held_out) <= _MAX_VALIDATION:
            raise UserError(
                f"tasks.validation must have from 1 to {_MAX_VALIDATION} tasks whose prompts fit "
                + _limit_in_words(config, sampling, context)
            )
    longest = reader.longest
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
        held_out=[(section.grader, task.asking_for(target)) for section, task in held_out],
        sampling=sampling,
        targets=targets,
        longest_prompt=longest,
        too_long=reader.too_long,
        gold_report=[],
        answers=_sources(config, private, capabilities),
        has_code=reader.has_code,
        is_dated=chat.template.is_dated,
    )
    refuse_to_run_code(config, capabilities, tasks)
    return dataclasses.replace(tasks, gold_report=reader.golds.check() + warnings)


def _limit_in_words(config: Config, sampling: Sampling, context: int) -> str:
    most = config.tasks.max_prompt_tokens
    if most and most < context - sampling.max_tokens:
        return f"in tasks.max_prompt_tokens = {most}"
    return (
        f"beside sampling.max_tokens = {sampling.max_tokens} "
        f"in the model's context of {context} tokens"
    )


class _TaskReader:
    """Makes tasks of problems, and notes what it has met.

    A prompt has `room` for so many tokens, of which a length target's `sentence` takes some.
    """

    def __init__(
        self,
        config: Config,
        chat: ChatFormat,
        capabilities: Capabilities,
        by_owner: bool,
        turns: int,
        sentence: int,
        room: int,
    ) -> None:
        self.longest = self.too_long = 0
        self.has_code = False
        self.golds = GoldSample(config.seed, capabilities)
        self._config = config
        self._chat = chat
        self._capabilities = capabilities
        self._by_owner = by_owner
        self._turns = turns
        self._sentence = sentence
        self._room = min(room, config.tasks.max_prompt_tokens or room)

    def tasks(self, number: int, problems: ProblemSet) -> Iterator[tuple[_Section, Problem, Task]]:
        """`number` is that of the config's source by whose rules they are graded."""
        config, by_owner = self._config, self._by_owner
        env = env_spec_of(config.tasks.sources[number], self._capabilities)
        is_spliced = bool(config.length.targets)
        for problem, task in tokenise(problems.problems, self._chat, is_spliced, self._turns):
            length = len(task.prompt) + self._sentence
            if length > self._room:
                self.too_long += 1
                continue
            self.longest = max(self.longest, length)
            self.has_code = self.has_code or problem.grader == "code"
            self.golds.offer(problem)
            if by_owner:
                task = replace(task, answer=problem.grading_spec(number).as_answer())
            grader = OWNER if by_owner else problem.grader
            if episode := task.episode:
                row = env.as_it_reads(episode.row) if env and by_owner else episode.row
                task = replace(task, episode=replace(episode, grader=grader, row=row))
            yield _Section(number, episode.environment if episode else grader), problem, task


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
            if env.traits.runs_only_here:
                continue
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
