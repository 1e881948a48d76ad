"""The games of one group, in a process of their own."""

import faulthandler
import json
import random
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any

import numpy.random

from node.environments.env import Env, EnvFactory, EnvResponse
from node.environments.replies import ModelReply
from node.protocol.episodes import Outcome
from node.protocol.fields import MiB
from node.rewards.plugins import explain
from node.rewards.scores import as_score

#: Of one observation. It is twice what the longest episode could hold of English.
MAX_CHARACTERS = MiB


class EnvWorker:
    """Each game has the global generators of random numbers to itself, seeded as its group is."""

    def __init__(self, kind: EnvFactory) -> None:
        self._kind = kind
        self._games: dict[int, Env] = {}
        self._generators: dict[int, tuple[Any, Any]] = {}

    def serve(self, connection: Connection) -> None:
        """A request is a method, a time limit, and the arguments of several calls."""
        while True:
            method, seconds, calls = connection.recv()
            results = []
            try:
                for arguments in calls:
                    # This ends the process even within a call into C, and logs where it hung.
                    faulthandler.dump_traceback_later(seconds, exit=True)
                    results.append(getattr(self, method)(*arguments))
                reply: tuple[str, list[object]] = ("", results)
            except (Exception, SystemExit) as error:  # A user's code may raise anything.
                reply = (explain(error, hides_folders=True), [])  # The owner will read it.
            faulthandler.cancel_dump_traceback_later()
            connection.send(reply)

    def begin(self, sample: int, seed: int, row: str) -> str:
        random.seed(seed)
        numpy.random.seed(seed)
        with self._turn_of(sample):
            self._games[sample] = game = self._kind.new_game()
            return _checked((game.begin(seed, json.loads(row)),))[0]

    def answer(self, sample: int, reply: ModelReply) -> EnvResponse | None:
        with self._turn_of(sample):
            answer = self._games[sample].answer(reply)
        return answer and answer._replace(texts=_checked(answer.texts))

    def end(self, sample: int) -> Outcome:
        with self._turn_of(sample):
            game = self._games.pop(sample)
            reward, attributes = as_score(game.reward()), game.attributes()
        return Outcome(reward, attributes=json.dumps(attributes) if attributes else "")

    @contextmanager
    def _turn_of(self, sample: int) -> Iterator[None]:
        if states := self._generators.get(sample):
            random.setstate(states[0])
            numpy.random.set_state(states[1])
        yield
        self._generators[sample] = (random.getstate(), numpy.random.get_state())


def _checked(texts: tuple[str, ...]) -> tuple[str, ...]:
    size = sum(map(len, texts))
    if size > MAX_CHARACTERS:
        raise ValueError(f"an observation has {size} characters; the limit is {MAX_CHARACTERS}")
    return tuple(each.encode(errors="replace").decode() for each in texts)
