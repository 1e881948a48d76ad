"""Whether the latest groups had anything to learn from. No I/O."""

import math
from collections import deque
from statistics import fmean

from node import commands
from node.proof.rollouts import Group
from node.protocol.diagnosis import Cause, Diagnosis
from node.protocol.run import Sampling
from node.wording import counted

# So many groups in a row are no accident, unless the run has long had little signal.
_FEWEST_GROUPS = 32
# How seldom a run that goes on as before may have a streak that is taken for a loss of signal.
_CHANCE = 1e-4
# The share of signal before a streak is the mean of about this many groups.
_REMEMBERED_GROUPS = 1000
# With fewer groups of signal behind it, a model that solves everything has not learnt that here.
_FEWEST_TO_LEARN = 16


class SignalWatch:
    """Counts the groups in a row that had no signal, and those whose answers were all cut off.

    The run ends after `limit` groups without signal for one step, and is warned well before.
    """

    def __init__(self, run: str, sampling: Sampling, limit: int) -> None:
        self._run = run
        self._sampling = sampling
        self._limit = limit
        self._streak = 0
        self._cut_off_streak = 0
        self._learns_when_cut_off = False
        self._recent = deque[tuple[bool, float]](maxlen=_FEWEST_GROUPS)
        self._with_signal = 0.0
        self._groups = 0.0
        # Summed over the groups with signal, as they are remembered.
        self._rewards = 0.0

    def see(self, group: Group) -> None:
        self._recent.append((group.has_signal, fmean(group.rewards)))
        self._streak += 1
        if group.has_signal:
            kept = (1 - 1 / _REMEMBERED_GROUPS) ** self._streak
            self._with_signal = kept * self._with_signal + 1
            self._groups = kept * self._groups + self._streak
            self._rewards = kept * self._rewards + fmean(group.rewards)
            self._streak = 0
        # An answer of one token is meant to fill its limit.
        is_cut_off = self._sampling.max_tokens > 1 and all(group.cut_off(self._sampling))
        self._cut_off_streak = self._cut_off_streak + 1 if is_cut_off else 0
        # A reward may well tell unfinished answers apart, or find all that it needs in them.
        if self._are_all_cut_off:
            signal, reward = map(fmean, zip(*self._recent, strict=True))
            self._learns_when_cut_off |= signal >= 0.5 or (signal > 0 and reward > 0.5)

    def diagnosis(self) -> Diagnosis | None:
        if self._are_all_cut_off and not self._learns_when_cut_off:
            return self._cut_off()
        return self.no_signal() if self._has_lost_signal else None

    def remarks(self) -> list[str]:
        """For a run that learns all the same."""
        limit = self._sampling.max_tokens
        return [f"Every answer is cut off at {limit} tokens."] if self._are_all_cut_off else []

    @property
    def _are_all_cut_off(self) -> bool:
        return self._cut_off_streak >= min(_FEWEST_GROUPS, math.ceil(self._limit / 2))

    @property
    def _has_lost_signal(self) -> bool:
        if self._streak >= self._limit / 2:
            return True
        return self._streak >= _FEWEST_GROUPS and self._chance_of_streak < _CHANCE

    @property
    def _chance_of_streak(self) -> float:
        """In a run that goes on as before. Few groups tell little, so this is a beta-binomial's."""
        if not self._with_signal:
            return 0.0
        without, groups = self._groups - self._with_signal + 1, self._groups + 1
        return math.exp(
            math.lgamma(without + self._streak)
            - math.lgamma(without)
            - math.lgamma(groups + self._streak)
            + math.lgamma(groups)
        )

    def no_signal(self) -> Diagnosis:
        latest = list(self._recent)[-self._streak :]
        reward = fmean(each for _, each in latest) if latest else 0.0
        summary = (
            f"There is no signal: in the last {counted(self._streak, 'group')}, all the answers "
            f"to a prompt scored the same, {reward:.3g} on average."
        )
        figures = {"groups": self._streak, "reward": reward}
        if self._with_signal >= _FEWEST_TO_LEARN and reward > self._rewards / self._with_signal:
            advice = (
                "The model seems to have learnt these tasks. Stop here, or give it harder ones."
            )
            return Diagnosis(Cause.NO_SIGNAL, "fine", summary, figures, remedy=advice)
        return Diagnosis(
            Cause.NO_SIGNAL,
            "alarm",
            summary,
            figures,
            remedy="The tasks may be too hard or too easy, or the reward may not tell answers "
            "apart. Stop the run, and read some answers with their rewards:",
            command=self._reading_command(),
        )

    def _cut_off(self) -> Diagnosis:
        limit, groups = self._sampling.max_tokens, self._cut_off_streak
        return Diagnosis(
            Cause.CUT_OFF,
            "alarm",
            f"Every answer of the last {counted(groups, 'group')} was cut off at {limit} tokens, "
            "and most groups have no signal.",
            {"groups": groups, "max_tokens": limit},
            remedy="Raise sampling.max_tokens. To see where the answers break off, stop the run "
            "and read some:",
            command=self._reading_command(),
        )

    def _reading_command(self) -> str:
        return commands.try_config() or commands.show_rollouts(self._run)
