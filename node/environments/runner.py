"""The episodes of one group, in tokens. A worker runs them, and a validator replays them."""

from collections import Counter
from collections.abc import Mapping

from msgspec.structs import replace

from node.environments.chat_codec import ChatCodec, Tokens
from node.environments.env import EnvFailed, EnvResponse
from node.environments.processes import EnvHosts, EnvWorkerProcess
from node.environments.replies import ModelReply
from node.protocol.episodes import Outcome
from node.protocol.fields import MAX_SENTENCE
from node.protocol.tasks import Assignment


class EpisodeRunner:
    """Runs the episodes of one assignment. Its methods wait for envs, and may raise `EnvFailed`.

    `longest` is the most tokens that the prompt may come to.
    """

    def __init__(
        self,
        assignment: Assignment,
        hosts: EnvHosts,
        chat_codec: ChatCodec,
        longest: int,
    ) -> None:
        assert assignment.task.episode
        self.assignment = assignment
        self.episode = assignment.task.episode
        #: By sample, of those that have ended.
        self.outcomes: dict[int, Outcome] = {}
        self._hosts = hosts
        self._chat_codec = chat_codec
        self._longest = longest
        self._worker: EnvWorkerProcess | None = None
        # By sample, the prompt or the observation that its next reply follows.
        self._contexts: dict[int, Tokens] = {}
        # By sample: its turns, its tokens, its tool calls, and those of them that failed.
        self._turns = Counter[int]()
        self._used = Counter[int]()
        self._calls = Counter[int]()
        self._errors = Counter[int]()

    def close(self) -> None:
        if self._worker:
            self._worker.close()

    def begin(self) -> Tokens:
        """Returns the whole prompt. All the samples have one seed, and so face one problem."""
        task = self.assignment.task
        samples = len(self.assignment.seeds)
        self._worker = self._hosts.fork(self.episode)
        more, *others = {*self._worker.begin(samples, self.assignment.environment_seed)}
        if others:
            raise EnvFailed(f"one seed gave both {more!r:.100} and {others[0]!r:.100}")
        prompt = self._chat_codec.prompt(task, more)
        if not task.may_become(prompt, self._chat_codec.spelled):
            raise EnvFailed(f"its text {more!r:.100} changes the question before it")
        if len(prompt) > self._longest:
            raise EnvFailed(
                f"it made a prompt of {len(prompt)} tokens, and this run allows {self._longest}"
            )
        self._contexts = dict.fromkeys(range(samples), prompt)
        return prompt

    def respond(self, replies: Mapping[int, Tokens]) -> dict[int, Tokens | None]:
        """For each sample, the observation that follows its reply, or None if it has ended."""
        assert self._worker
        chat_codec = self._chat_codec
        read = {n: chat_codec.reply(self.episode, self._contexts[n], replies[n]) for n in replies}
        answers = dict(zip(replies, self._worker.answer(read), strict=True))
        observations = {n: self._observe(n, replies[n], read[n], answers[n]) for n in replies}
        ended = [sample for sample, each in observations.items() if each is None]
        for sample, outcome in zip(ended, self._worker.end(ended), strict=True):
            self.outcomes[sample] = replace(
                outcome,
                tool_calls=self._calls[sample],
                tool_errors=self._errors[sample],
                is_truncated=bool(answers[sample]) or chat_codec.is_cut_off(replies[sample]),
            )
        return observations

    def failure(self, error: EnvFailed) -> str:
        """What the owner is told of this error."""
        text = f"the environment {self.episode.environment} failed: {error}"
        whole = f"{text:.300}, with the seed {self.assignment.environment_seed} and the row "
        return (whole + self.episode.row)[:MAX_SENTENCE].encode(errors="replace").decode()

    def _observe(
        self, sample: int, tokens: Tokens, reply: ModelReply, answer: EnvResponse | None
    ) -> Tokens | None:
        self._turns[sample] += 1
        self._used[sample] += len(tokens)
        if answer is None:
            return None
        if answer.are_results:
            self._calls[sample] += len(answer.texts)
        self._errors[sample] += answer.errors
        sampling = self._chat_codec.sampling
        observation = self._chat_codec.observation(self.episode, tokens[-1], reply, answer)
        self._contexts[sample] = observation
        self._used[sample] += len(observation)
        has_room = self._used[sample] < sampling.max_tokens
        return observation if has_room and self._turns[sample] < sampling.turns else None
