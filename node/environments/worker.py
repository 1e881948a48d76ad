"""The envs of one group, in a fork of their host."""

import faulthandler
import json
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy.random

from node.environments.env import Env, EnvFactory, EnvFailed, EnvResponse
from node.environments.replies import ModelReply
from node.protocol.episodes import Outcome
from node.protocol.fields import MiB
from node.rewards.plugins import explain
from node.rewards.scores import as_score

#: Of one observation. It is twice what the longest episode could hold of English.
MAX_CHARACTERS = MiB


class EnvWorker:
    """An env for each sample of a group. One that takes over `timeout` seconds ends the process.

    Each has the global generators of random numbers to itself, seeded as its group is.
    """

    def __init__(self, factory: EnvFactory, timeout: float) -> None:
        self._factory = factory
        self._timeout = timeout
        self._envs: dict[int, Env] = {}
        self._generators: dict[int, tuple[Any, Any]] = {}

    def begin(self, samples: int, seed: int, row: str) -> list[str]:
        return [self._begin(sample, seed, row) for sample in range(samples)]

    def answer(self, replies: Mapping[int, ModelReply]) -> list[EnvResponse | None]:
        return [self._answer(sample, reply) for sample, reply in replies.items()]

    def end(self, samples: Sequence[int]) -> list[Outcome]:
        return [self._end(sample) for sample in samples]

    def _begin(self, sample: int, seed: int, row: str) -> str:
        with self._turn_of(sample):
            random.seed(seed)
            numpy.random.seed(seed)
            env = self._factory.new_env()
            self._envs[sample] = env
            (opening,) = _checked((env.begin(seed, json.loads(row)),))
            return opening

    def _answer(self, sample: int, reply: ModelReply) -> EnvResponse | None:
        with self._turn_of(sample):
            response = self._envs[sample].answer(reply)
            if response is None:
                return None
            return response._replace(texts=_checked(response.texts))

    def _end(self, sample: int) -> Outcome:
        with self._turn_of(sample):
            env = self._envs.pop(sample)
            reward = as_score(env.reward())
            attributes = env.attributes()
            return Outcome(reward, attributes=json.dumps(attributes) if attributes else "")

    @contextmanager
    def _turn_of(self, sample: int) -> Iterator[None]:
        if sample in self._generators:
            python_state, numpy_state = self._generators[sample]
            random.setstate(python_state)
            numpy.random.set_state(numpy_state)
        # This ends the process even within a call into C, and logs where it hung.
        faulthandler.dump_traceback_later(self._timeout, exit=True)
        try:
            yield
        except (Exception, SystemExit) as error:  # A user's code may raise anything.
            raise EnvFailed(explain(error, hides_folders=True)) from None  # The owner reads it.
        finally:
            faulthandler.cancel_dump_traceback_later()
        self._generators[sample] = (random.getstate(), numpy.random.get_state())


def _checked(texts: tuple[str, ...]) -> tuple[str, ...]:
    size = sum(map(len, texts))
    if size > MAX_CHARACTERS:
        raise ValueError(f"an observation has {size} characters; the limit is {MAX_CHARACTERS}")
    return tuple(each.encode(errors="replace").decode() for each in texts)
