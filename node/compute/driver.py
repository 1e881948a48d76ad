"""Keeps an engine and its groups' environments going, so that neither waits for the other."""

from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from typing import Any

from node.engines.interface import Engine, Request, Turn
from node.environments.chat_codec import ChatCodec
from node.environments.env import EnvFailed
from node.environments.runner import EpisodeRunner
from node.proof.rollouts import Completion, Group
from node.protocol.tasks import Assignment
from node.runtime.watchdog import report_progress

# Each has a process and a thread. The others wait.
_MAX_RUNNING = 128
# An idle engine waits this long for an environment, and then for more, so as to read them together.
_IDLE_SECONDS = 0.25
_LINGER_SECONDS = 0.02


@dataclass
class _RunningGroup:
    """A group whose episodes have begun. `decoding` counts the samples that are within a turn."""

    runner: EpisodeRunner
    thread: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1))
    prompt: tuple[int, ...] = ()
    decoding: int = 0
    failure: str = ""

    def close(self) -> None:
        self.thread.submit(self.runner.close)
        self.thread.shutdown(wait=False)


class Driver:
    """Takes assignments with or without an environment, and gives their groups with no rewards."""

    def __init__(
        self,
        engine: Engine,
        chat_codec: ChatCodec,
        new_runner: Callable[[Assignment], EpisodeRunner],
    ) -> None:
        self._engine = engine
        self._sampling = chat_codec.sampling
        self._stop_strings = chat_codec.stop_strings
        self._new_runner = new_runner
        self._plain: dict[int, Assignment] = {}
        self._waiting = deque[tuple[int, Assignment]]()
        self._running: dict[int, _RunningGroup] = {}
        #: Each with its ticket, and with the turns that it answers unless it is the first.
        self._asked: dict[Future[Any], tuple[int, list[Turn]]] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._plain or self._waiting or self._running)

    @property
    def is_decoding(self) -> bool:
        """False while every group waits for its environment."""
        return bool(self._plain) or any(each.decoding for each in self._running.values())

    def add(self, ticket: int, assignment: Assignment) -> None:
        if assignment.task.episode:
            self._waiting.append((ticket, assignment))
        else:
            self._start(ticket, assignment, assignment.task.prompt, None)
            self._plain[ticket] = assignment

    def clear(self) -> None:
        self._engine.clear()
        for asked in self._asked:
            asked.cancel()
        for running in self._running.values():
            running.close()
        self._plain.clear()
        self._waiting.clear()
        self._running.clear()
        self._asked.clear()

    def advance(self) -> dict[int, Group]:
        """A few more tokens of each sample that is not waiting. Returns the groups that end."""
        while self._waiting and len(self._running) < _MAX_RUNNING:
            ticket, assignment = self._waiting.popleft()
            running = _RunningGroup(self._new_runner(assignment))
            self._running[ticket] = running
            self._asked[running.thread.submit(running.runner.begin)] = (ticket, [])
        if not self.is_decoding:
            report_progress()  # An environment has a time limit of its own.
            wait(self._asked, _IDLE_SECONDS, FIRST_COMPLETED)
            wait(self._asked, _LINGER_SECONDS)
        ended = self._hear()
        ended |= {n: self._group(n, made) for n, made in self._engine.advance().items()}
        if self._running:
            self._ask(self._engine.turns())
        return ended

    def _ask(self, turns: list[Turn]) -> None:
        by_ticket = defaultdict[int, list[Turn]](list)
        for turn in turns:
            by_ticket[turn.ticket].append(turn)
        for ticket, own in by_ticket.items():
            running = self._running[ticket]
            running.decoding -= len(own)
            replies = {turn.sample: turn.reply for turn in own}
            self._asked[running.thread.submit(_respond, running, replies)] = (ticket, own)

    def _hear(self) -> dict[int, Group]:
        """Returns the groups whose environment failed before they began."""
        ended = {}
        for asked in [each for each in self._asked if each.done()]:
            ticket, turns = self._asked.pop(asked)
            running = self._running[ticket]
            for turn in turns:
                observation = asked.result().get(turn.sample)
                self._engine.resume(turn, observation)
                if observation is not None:
                    running.decoding += 1
            if not turns and not self._begin(ticket, running, asked):
                ended[ticket] = self._group(ticket, [])
        return ended

    def _begin(self, ticket: int, running: _RunningGroup, asked: Future[tuple[int, ...]]) -> bool:
        try:
            running.prompt = asked.result()
        except EnvFailed as error:
            running.failure = running.runner.failure(error)
            return False
        work = running.runner.assignment
        self._start(ticket, work, running.prompt, self._sampling.turn_tokens)
        running.decoding = len(work.seeds)
        return True

    def _start(
        self, ticket: int, work: Assignment, prompt: tuple[int, ...], turn_tokens: int | None
    ) -> None:
        request = Request(prompt, work.seeds, turn_tokens, work.is_trusted, self._stop_strings)
        self._engine.add(ticket, request, self._sampling)

    def _group(self, ticket: int, made: list[Completion]) -> Group:
        if assignment := self._plain.pop(ticket, None):
            return Group(assignment.slot, assignment.task.prompt, tuple(made), ())
        running = self._running.pop(ticket)
        running.close()
        slot = running.runner.assignment.slot
        outcomes = running.runner.outcomes
        if running.failure:
            return Group(slot, (), (), (), failure=running.failure)
        whole = (replace(each, outcome=outcomes[sample]) for sample, each in enumerate(made))
        return Group(slot, running.prompt, tuple(whole), ())


def _respond(
    running: _RunningGroup, replies: dict[int, tuple[int, ...]]
) -> dict[int, tuple[int, ...] | None]:
    """After a failure, each sample of the group ends with its turn."""
    if not running.failure:
        try:
            return running.runner.respond(replies)
        except EnvFailed as error:
            running.failure = running.runner.failure(error)
    return {}
