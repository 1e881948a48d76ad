"""Workers that cheat in episodes. Each works with any environment."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from node.compute.generator import Generator
from node.environments.chat_codec import Tokens
from node.environments.env import EnvResponse
from node.environments.replies import ModelReply
from node.environments.runner import EpisodeRunner
from node.proof.rollouts import Group
from node.protocol.tasks import Assignment
from sim.cheats.workers import Cheat


class _Forging(EpisodeRunner):
    """Changes a token of the first observation, or makes one up where the episode has ended."""

    _has_ended: set[int]

    def begin(self) -> Tokens:
        self._has_ended = set()
        return super().begin()

    def respond(self, replies: Mapping[int, Tokens]) -> dict[int, Tokens | None]:
        true = super().respond({n: each for n, each in replies.items() if n not in self._has_ended})
        forged = dict.fromkeys(replies) | true
        for sample, observation in true.items():
            if self._turns[sample] == 1 and self._chat_codec.sampling.turns > 1:
                forged[sample] = self._forged(sample, replies[sample], observation)
        return forged

    def _forged(self, sample: int, reply: Tokens, true: Tokens | None) -> Tokens | None:
        chat_codec = self._chat_codec
        episode = self.episode
        read = chat_codec.reply(episode, (), reply)
        made_up = chat_codec.observation(episode, reply[-1], read, EnvResponse(("1",)))
        if true is None:
            if len(reply) + len(made_up) >= chat_codec.sampling.max_tokens:
                return None
            self._has_ended.add(sample)
            return made_up
        another = chat_codec.observation(episode, reply[-1], read, EnvResponse(("2",)))
        pairs = enumerate(zip(made_up, another, strict=False))
        start, digits = next((n, pair) for n, pair in pairs if pair[0] != pair[1])
        place = max(0, len(true) - (len(made_up) - start))
        other = next(each for each in digits if each not in true[place:][:1])
        return (*true[:place], other, *true[place + 1 :]) if true else true


class _Cutting(EpisodeRunner):
    """Ends each episode after its first turn, as if the environment had."""

    def _observe(
        self, sample: int, tokens: Tokens, reply: ModelReply, answer: EnvResponse | None
    ) -> Tokens | None:
        super()._observe(sample, tokens, reply, answer)
        return None


class ForgedObservation(Cheat):
    """The model really draws after the forged tokens, so only the environment's replay can tell."""

    runner_class: type[EpisodeRunner] = _Forging

    def forge(self, folder: Path, work: list[Assignment], honest: list[Group]) -> list[Group]:
        return self.make_groups(folder, work, self.recipe.sampling, self.runner_class)


class CutEpisode(ForgedObservation):
    """Claims that each episode ended after its first turn."""

    runner_class = _Cutting


class ReplayedEpisode(Cheat):
    """Runs each episode a second time with other draws, and keeps it unless it went worse."""

    def forge(self, folder: Path, work: list[Assignment], honest: list[Group]) -> list[Group]:
        again = [replace(each, seeds=tuple(seed ^ 1 for seed in each.seeds)) for each in work]
        return list(map(_better, self.make_groups(folder, again, self.recipe.sampling), honest))


def _better(second: Group, first: Group) -> Group:
    if first.failure or second.failure:
        return first
    pairs = zip(first.rewards, second.rewards, strict=True)
    better = [first if before > after else second for before, after in pairs]
    completions = tuple(group.completions[sample] for sample, group in enumerate(better))
    rewards = tuple(group.rewards[sample] for sample, group in enumerate(better))
    return replace(first, completions=completions, rewards=rewards)


EPISODE_WORKERS: dict[str, type[Generator]] = {
    "forged-observation": ForgedObservation,
    "cut-episode": CutEpisode,
    "replayed-episode": ReplayedEpisode,
}
