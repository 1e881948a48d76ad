"""Grades what a model wrote on this machine alone."""

from collections.abc import Sequence
from dataclasses import dataclass

from node.protocol.chat import THINK, Thinking
from node.rewards.calling import PlayedEpisode, TrainerState
from trainer.rewards.scorer import Scorer, Scores
from trainer.tasks.rewards import GradingSpec


@dataclass(frozen=True)
class Sampled:
    """A task's completions. `prompt` has its special tokens, and `texts` are for the graders."""

    prompt: str
    opening: str
    texts: Sequence[str]
    tokens: Sequence[tuple[int, ...]]
    are_cut_off: Sequence[bool]
    episodes: Sequence[PlayedEpisode] = ()
    marks: Thinking = THINK

    def scores(self, scorer: Scorer, key: GradingSpec, steps: int = 1) -> Scores:
        state = TrainerState(0, steps)
        return scorer.score(
            key, self.texts, self.tokens, state, self.opening, self.episodes, self.marks
        )
