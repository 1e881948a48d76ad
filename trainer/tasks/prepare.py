"""A run's tasks, streamed from their sources into pages on disk. Only held-out ones are kept."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from node.environments import conformance as episodes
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
from node.rewards.conformance import make_trial
from trainer.config import Config, SourceConfig
from trainer.tasks.chat.format import ChatFormat
from trainer.tasks.environments import env_spec_of
from trainer.tasks.gold import GoldSample
from trainer.tasks.grading import who_grades
from trainer.tasks.prepared import Tasks, answers_beside
from trainer.tasks.problem import ProblemSet
from trainer.tasks.prompts import tokenise
from trainer.tasks.rewards import GradingSpec
from trainer.tasks.sampling import sampling_for, targets_for
from trainer.tasks.split import HeldOutSplit

_PAGE_SIZE = 256 * KiB
_WEIGHT_SCALE = 1 << 30
_CASES = 8
# An environment may add this to a prompt, beyond twice the most that it added in its trial.
_OPENING_TOKENS = 256

#: The number of a source in the config, and a grader's name.
Kind = tuple[int, str]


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
    split = HeldOutSplit[Kind](config.tasks.held_out, config.seed, chat.template.is_dated)
    books = defaultdict[Kind, _PageWriter](lambda: _PageWriter(folder))
    private = defaultdict[Kind, _PageWriter](lambda: _PageWriter(answers_beside(folder)))

    def keep(tasks: Iterator[tuple[Kind, Task]]) -> None:
        for kind, task in tasks:
            books[kind].add(replace(task, answer="", opening=UNSET) if by_owner else task)
            if by_owner:
                private[kind].add(task)

    longest = too_long = more = 0
    golds, graders = GoldSample(config.seed, capabilities), set[str]()
    for number, problems in enumerate(sets):
        if not by_owner:
            _refuse_functions_beside_episodes(config.tasks.sources[number])
        setting = env_spec_of(config.tasks.sources[number], capabilities)
        for problem, task in tokenise(problems.problems, chat, bool(targets), sampling.turns):
            length = len(task.prompt) + sentence
            if length > room:
                too_long += 1
                continue
            longest = max(longest, length)
            graders.add(problem.grader)
            golds.offer(problem)
            if by_owner:
                task = replace(task, answer=GradingSpec.of(problem, number).as_answer())
            grader = OWNER if by_owner else problem.grader
            if episode := task.episode:
                row = setting.as_it_reads(episode.row) if setting and by_owner else episode.row
                task = replace(task, episode=replace(episode, grader=grader, row=row))
            keep(split.offer((number, episode.environment if episode else grader), problem, task))
    keep(split.trim())
    if not books:
        raise UserError(
            f"no prompt fits beside sampling.max_tokens = {sampling.max_tokens} "
            f"in the model's context of {context} tokens"
        )
    report = [*_add_trials(books, capabilities)]
    for (number, _), book in books.items():
        if setting := env_spec_of(config.tasks.sources[number], capabilities):
            tried = episodes.make_trial(setting.plugin, book.first_episodes, setting.traits.tools)
            book.trial, report = tried.trial, report + tried.warnings
            added = max(len(chat.tokenizer.tokenize(each)) for each in tried.openings)
            more = max(more, 2 * added + _OPENING_TOKENS)
    longest = min(room, longest + more)
    if largest_group(sampling, longest) > MAX_FILES_SIZE:
        raise UserError(
            f"a group could exceed the {MAX_FILES_SIZE} bytes of a submission; "
            "lower sampling.group_size or sampling.max_tokens"
        )
    # The paper evaluates with its longest target.
    target = max(targets, key=lambda each: each.tokens, default=None)
    held_out = [(grader, task.asking_for(target)) for (_, grader), task in split.held_out()]
    sources, answers = (_sources(config, each, capabilities) for each in (books, private))
    tasks = Tasks(
        sources, held_out, sampling, targets, longest, too_long, [], answers, "code" in graders
    )
    refuse_to_run_code(config, capabilities, tasks)
    return dataclasses.replace(
        tasks, gold_report=golds.check() + report, is_dated=chat.template.is_dated
    )


def _add_trials(books: dict[Kind, "_PageWriter"], capabilities: Capabilities) -> Iterator[str]:
    """Yields lines for the log."""
    for (_, grader), book in books.items():
        if not book.first_episodes and (plugin := capabilities.plugin(grader)):
            book.trial, is_repeatable = make_trial(plugin, book.first_answers)
            if not is_repeatable:
                yield (
                    f"the reward {plugin.name} gives other results each time, so validators will "
                    'drop its groups; set tasks.graded_by = "owner"'
                )


def _refuse_functions_beside_episodes(source: SourceConfig) -> None:
    is_function = source.reward and source.reward not in (*BUILT_IN, "code")
    if source.plays and is_function:
        raise UserError('beside an environment, a reward function needs tasks.graded_by = "owner"')


def refuse_to_run_code(config: Config, capabilities: Capabilities, tasks: Tasks) -> None:
    """Where only other machines grade the code, the trainer needs no sandbox."""
    sources, held_out = tasks.sources, tasks.held_out
    if capabilities.code:
        return
    if tasks.answers and tasks.has_code:
        raise UserError(
            "the tasks include code, which the owner would grade; pass --allow-code, or set "
            'tasks.graded_by = "worker", which hands every answer to the workers'
        )
    graders = {
        "pool.own_validator = false": (
            config.pool.own_validator and any(each.reward == "code" for each in sources)
        ),
        "tasks.held_out = 0": any(grader == "code" for grader, _ in held_out),
    }
    if settings := [setting for setting, runs_code in graders.items() if runs_code]:
        raise UserError(
            "the tasks include code, which the trainer would run too; pass --allow-code, "
            f"or leave that to other machines with {' and '.join(settings)}"
        )


class _PageWriter:
    """The pages of one `Source`."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self.count = 0
        self.trial: ConformanceSuite | UnsetType = UNSET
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
            self._size += (size := len(encode(task.episode)))
            if not self.first_episodes or (len(self.first_episodes) < _CASES and size < _PAGE_SIZE):
                self.first_episodes.append(task.episode)
        if self._size >= _PAGE_SIZE:
            self._turn()

    def close(self) -> Blob:
        if self._open:
            self._turn()
        return self._write(Index(tuple(self._pages), conformance=self.trial))

    def _turn(self) -> None:
        self._pages.append((self.count - len(self._open), self._write(Page(tuple(self._open)))))
        self._open, self._size = [], 0

    def _write(self, body: Page | Index) -> Blob:
        data = encode(body)
        blob = Blob.of(data)
        (self._folder / blob.digest).write_bytes(data)
        return blob


def _sources(
    config: Config, books: dict[Kind, _PageWriter], capabilities: Capabilities
) -> tuple[Source, ...]:
    """Without weights, every task is as likely as any other."""
    weights = {}
    for (number, grader), book in sorted(books.items()):
        total = sum(each.count for kind, each in books.items() if kind[0] == number)
        weights[number, grader] = (
            (config.tasks.sources[number].weight or total) * book.count / total
        )
    scale = _WEIGHT_SCALE / (sum(weights.values()) or 1)
    sources = []
    for kind, weight in weights.items():
        book, plugin = books[kind], capabilities.plugin(kind[1])
        share, package = max(1, round(weight * scale)), plugin.package[:64] if plugin else ""
        plays = bool(book.first_episodes) or UNSET
        sources.append(Source(kind[1], share, book.count, book.close(), package, plays))
    return tuple(sources)
