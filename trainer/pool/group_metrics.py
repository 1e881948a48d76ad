"""Metrics on the groups that were accepted between two batches. No I/O."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean

from node.proof.rollouts import Group
from node.protocol.run import Sampling


class GroupMetrics:
    """Collects values from each accepted group, and gives their means with each batch."""

    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._values = defaultdict[str, list[float]](list)
        self._tokens = 0
        self._last: dict[str, float] = {}

    def see(self, group: Group, more: Iterable[tuple[str, float]] = ()) -> None:
        """Count a group, with `more` values of its own, such as the parts of its rewards."""
        values = self._values
        for name, value in more:
            values[name].append(value)
        self._tokens += group.token_count
        values["completion_tokens"] += [len(each.tokens) for each in group.completions]
        values["truncated"] += [each.is_cut_off(self._sampling) for each in group.completions]
        for each in group.completions:
            if each.outcome:
                values["turns"].append(len(each.observations) + 1)
                values["observation_tokens"].append(each.length - len(each.tokens))
                values["tool_calls"].append(each.outcome.tool_calls)
                values["tool_errors"].append(each.outcome.tool_errors)
        if self._sampling.max_turns:
            values["environment_failures"].append(0)
        if group.rewards:
            mean = fmean(group.rewards)
            values["reward"].append(mean)
            values["reward_std"].append(fmean((each - mean) ** 2 for each in group.rewards) ** 0.5)
            values["filtered"].append(not group.has_signal)

    def see_failure(self) -> None:
        self._values["environment_failures"].append(1)

    @property
    def reward(self) -> float:
        return fmean(self._values.get("reward", [0.0]))

    def take(self, batch: Iterable[Group]) -> dict[str, float]:
        """The means. With nothing new the last stand, as the batch's would leave out solved tasks.

        Only a first batch that was accepted before a restart has to speak for itself.
        """
        tokens = self._tokens
        if "reward" not in self._values and not self._last:
            for group in batch:
                self.see(group)
        if "reward" in self._values:
            lengths = self._values["completion_tokens"]
            self._last = {name: fmean(values) for name, values in self._values.items()}
            self._last |= {
                "completion_tokens_min": min(lengths),
                "completion_tokens_max": max(lengths),
            }
            self._values.clear()
        self._tokens = 0
        return self._last | {"accepted_tokens": tokens}
