"""Keeps an engine and its groups' environments going, so that neither waits for the other."""

from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from typing import Any

from node.engines.interface import Engine, Request, Turn
from node.environments.processes import EnvironmentFailed
from node.environments.runner import EpisodeRunner
from node.proof.rollouts import Completion, Group
from node.protocol.run import Sampling
from node.protocol.tasks import Assignment
from node.runtime.watchdog import report_progress

# Each has a process and a thread. The others wait.
_MAX_PLAYS = 128
# An idle engine waits this long for an environment, and then for more, so as to read them together.
_IDLE_SECONDS, _LINGER_SECONDS = 0.25, 0.02


@dataclass
class _Playing:
    """`decoding` counts the samples that are within a turn."""

    play: EpisodeRunner
    thread: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1))
    prompt: tuple[int, ...] = ()
    decoding: int = 0
    failure: str = ""

    def close(self) -> None:
        self.thread.submit(self.play.close)
        self.thread.shutdown(wait=False)


class Driver:
    """Takes assignments with or without an environment, and gives their groups with no rewards."""

    def __init__(
        self, engine: Engine, sampling: Sampling, new_play: Callable[[Assignment], EpisodeRunner]
    ) -> None:
        self._engine = engine
        self._sampling = sampling
        self._new_play = new_play
        self._plain: dict[int, Assignment] = {}
        self._waiting = deque[tuple[int, Assignment]]()
        self._playing: dict[int, _Playing] = {}
        #: Each with its ticket, and with the turns that it answers unless it is the first.
        self._asked: dict[Future[Any], tuple[int, list[Turn]]] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._plain or self._waiting or self._playing)

    def add(self, ticket: int, assignment: Assignment) -> None:
        if assignment.task.episode:
            self._waiting.append((ticket, assignment))
        else:
            request = Request(assignment.task.prompt, assignment.seeds)
            self._engine.add(ticket, request, self._sampling)
            self._plain[ticket] = assignment

    def clear(self) -> None:
        self._engine.clear()
        for asked in self._asked:
            asked.cancel()
        for playing in self._playing.values():
            playing.close()
        self._plain, self._waiting, self._playing, self._asked = {}, deque(), {}, {}

    def advance(self) -> dict[int, Group]:
        """About one more token of each sample that is not waiting. Returns the groups that end."""
        while self._waiting and len(self._playing) < _MAX_PLAYS:
            ticket, assignment = self._waiting.popleft()
            self._playing[ticket] = playing = _Playing(self._new_play(assignment))
            self._asked[playing.thread.submit(playing.play.begin)] = (ticket, [])
        if not self._plain and not any(each.decoding for each in self._playing.values()):
            report_progress()  # An environment has a time limit of its own.
            wait(self._asked, _IDLE_SECONDS, FIRST_COMPLETED)
            wait(self._asked, _LINGER_SECONDS)
        ended = self._hear()
        ended |= {n: self._group(n, made) for n, made in self._engine.advance().items()}
        if self._playing:
            self._ask(self._engine.turns())
        return ended

    def _ask(self, turns: list[Turn]) -> None:
        by_ticket = defaultdict[int, list[Turn]](list)
        for turn in turns:
            by_ticket[turn.ticket].append(turn)
        for ticket, own in by_ticket.items():
            playing = self._playing[ticket]
            playing.decoding -= len(own)
            replies = {turn.sample: turn.reply for turn in own}
            self._asked[playing.thread.submit(_respond, playing, replies)] = (ticket, own)

    def _hear(self) -> dict[int, Group]:
        """Returns the groups whose environment failed before they began."""
        ended = {}
        for asked in [each for each in self._asked if each.done()]:
            ticket, turns = self._asked.pop(asked)
            playing = self._playing[ticket]
            for turn in turns:
                observation = asked.result().get(turn.sample)
                self._engine.resume(turn, observation)
                playing.decoding += observation is not None
            if not turns and not self._begin(ticket, playing, asked):
                ended[ticket] = self._group(ticket, [])
        return ended

    def _begin(self, ticket: int, playing: _Playing, asked: Future[tuple[int, ...]]) -> bool:
        try:
            playing.prompt = asked.result()
        except EnvironmentFailed as error:
            playing.failure = playing.play.failure(error)
            return False
        seeds, sampling = playing.play.assignment.seeds, self._sampling
        self._engine.add(ticket, Request(playing.prompt, seeds, sampling.turn_tokens), sampling)
        playing.decoding = len(seeds)
        return True

    def _group(self, ticket: int, made: list[Completion]) -> Group:
        if assignment := self._plain.pop(ticket, None):
            return Group(assignment.slot, assignment.task.prompt, tuple(made), ())
        playing = self._playing.pop(ticket)
        playing.close()
        slot, outcomes = playing.play.assignment.slot, playing.play.outcomes
        if playing.failure:
            return Group(slot, (), (), (), failure=playing.failure)
        whole = (replace(each, outcome=outcomes[sample]) for sample, each in enumerate(made))
        return Group(slot, playing.prompt, tuple(whole), ())


def _respond(
    playing: _Playing, replies: dict[int, tuple[int, ...]]
) -> dict[int, tuple[int, ...] | None]:
    """After a failure, each sample of the group ends with its turn."""
    if not playing.failure:
        try:
            return playing.play.respond(replies)
        except EnvironmentFailed as error:
            playing.failure = playing.play.failure(error)
    return {}
