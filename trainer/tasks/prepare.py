"""A run's tasks, streamed from their sources into pages on disk. Only held-out ones are kept."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from node.errors import UserError
from node.protocol.fields import Blob, KiB, encode
from node.protocol.pool import MAX_FILES_SIZE
from node.protocol.run import Source
from node.protocol.tasks import MAX_PROMPT_TOKENS, Index, Page, Task, largest_group
from node.rewards.abilities import Abilities
from trainer.config import Config
from trainer.tasks.gold import GoldSample
from trainer.tasks.prepared import Tasks
from trainer.tasks.problem import ProblemSet
from trainer.tasks.prompts import TextModel, sampling_for, targets_for, tokenise
from trainer.tasks.split import Split

_PAGE_SIZE = 256 * KiB
_WEIGHT_SCALE = 1 << 30

#: The number of a source in the config, and a grader's name.
Kind = tuple[int, str]


def prepare_tasks(
    config: Config, sets: Sequence[ProblemSet], model: TextModel, abilities: Abilities, folder: Path
) -> Tasks:
    """Writes every page and index to `folder`, named by its digest."""
    sampling = sampling_for(config, sets, model)
    targets = targets_for(config, sampling, model.tokenizer)
    sentence = max((len(each.sentence) for each in targets), default=0)
    room = min(model.context - sampling.max_tokens, MAX_PROMPT_TOKENS)
    folder.mkdir(exist_ok=True)
    split, books = Split[Kind](config.tasks.held_out, config.seed), dict[Kind, _Book]()

    def keep(tasks: Iterator[tuple[Kind, Task]]) -> None:
        for kind, task in tasks:
            if kind not in books:
                books[kind] = _Book(folder)
            books[kind].add(task)

    longest = too_long = 0
    golds = GoldSample(config.seed, abilities)
    for number, problems in enumerate(sets):
        for problem, task in tokenise(problems.problems, model.tokenizer, bool(targets)):
            if (length := len(task.prompt) + sentence) > room:
                too_long += 1
            else:
                longest = max(longest, length)
                golds.offer(problem)
                keep(split.offer((number, problem.grader), task))
    keep(split.trim())
    if not books:
        raise UserError(
            f"no prompt fits beside sampling.max_tokens = {sampling.max_tokens} "
            f"in the model's context of {model.context} tokens"
        )
    if largest_group(sampling, longest) > MAX_FILES_SIZE:
        raise UserError(
            f"a group could exceed the {MAX_FILES_SIZE} bytes of a submission; "
            "lower sampling.group_size or sampling.max_tokens"
        )
    # The paper evaluates with its longest target.
    target = max(targets, key=lambda each: each.tokens, default=None)
    held_out = [(grader, task.asking_for(target)) for (_, grader), task in split.held_out()]
    sources = _sources(config, books, abilities)
    refuse_to_run_code(config, abilities, sources, held_out)
    return Tasks(sources, held_out, sampling, targets, longest, too_long, golds.check())


def refuse_to_run_code(
    config: Config,
    abilities: Abilities,
    sources: Sequence[Source],
    held_out: list[tuple[str, Task]],
) -> None:
    """Where only other machines grade the code, the trainer needs no sandbox."""
    if abilities.code:
        return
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


class _Book:
    """The pages of one `Source`."""

    def __init__(self, folder: Path) -> None:
        self.count = 0
        self._folder = folder
        self._pages: list[tuple[int, Blob]] = []
        self._open: list[Task] = []
        self._size = 0

    def add(self, task: Task) -> None:
        self._open.append(task)
        self.count += 1
        self._size += 3 * len(task.prompt) + len(task.answer)
        if self._size >= _PAGE_SIZE:
            self._turn()

    def close(self) -> Blob:
        if self._open:
            self._turn()
        return self._write(Index(tuple(self._pages)))

    def _turn(self) -> None:
        self._pages.append((self.count - len(self._open), self._write(Page(tuple(self._open)))))
        self._open, self._size = [], 0

    def _write(self, body: Page | Index) -> Blob:
        blob = Blob.of(data := encode(body))
        (self._folder / blob.digest).write_bytes(data)
        return blob


def _sources(config: Config, books: dict[Kind, _Book], abilities: Abilities) -> tuple[Source, ...]:
    """Without weights, every task is as likely as any other."""
    weights = {}
    for (number, grader), book in sorted(books.items()):
        total = sum(each.count for kind, each in books.items() if kind[0] == number)
        weights[number, grader] = (
            (config.tasks.sources[number].weight or total) * book.count / total
        )
    scale = _WEIGHT_SCALE / sum(weights.values())
    sources = []
    for kind, weight in weights.items():
        book, plugin = books[kind], abilities.plugin(kind[1])
        share, package = max(1, round(weight * scale)), plugin.package[:64] if plugin else ""
        sources.append(Source(kind[1], share, book.count, book.close(), package))
    return tuple(sources)
