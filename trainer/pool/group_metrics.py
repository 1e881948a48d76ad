"""Metrics on the groups that were accepted between two batches. No I/O."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean, stdev

from node.proof.rollouts import Group
from node.protocol.run import Sampling


class GroupMetrics:
    """Collects values from each accepted group, and gives their means with each batch."""

    def __init__(self) -> None:
        self._values = defaultdict[str, list[float]](list)
        self._rewards: list[float] = []
        self._tokens = 0
        self._last: dict[str, float] = {}

    def see(
        self, group: Group, cut_off: Sequence[bool], more: Iterable[tuple[str, float]] = ()
    ) -> None:
        """Count a group, of whose samples some are `cut_off`.

        It may have `more` values of its own, such as the parts of its rewards.
        """
        values = self._values
        for name, value in more:
            values[name].append(value)
        self._tokens += group.token_count
        values["completion_tokens"] += [len(each.tokens) for each in group.completions]
        values["truncated"] += cut_off
        values["prompt_tokens"].append(len(group.prompt))
        for each, is_cut_off in zip(group.completions, cut_off, strict=True):
            if not is_cut_off:
                values["terminated_tokens"].append(len(each.tokens))
            if each.outcome:
                values["turns"].append(len(each.observations) + 1)
                values["observation_tokens"].append(each.length - len(each.tokens))
                values["tool_calls"].append(each.outcome.tool_calls)
                values["tool_errors"].append(each.outcome.tool_errors)
        if any(each.outcome for each in group.completions):
            values["environment_failures"].append(0)
        if group.rewards:
            self._rewards += group.rewards
            mean = fmean(group.rewards)
            values["reward"].append(mean)
            values["reward_std"].append(fmean((each - mean) ** 2 for each in group.rewards) ** 0.5)
            values["filtered"].append(not group.has_signal)

    def see_failure(self) -> None:
        self._values["environment_failures"].append(1)

    @property
    def reward(self) -> float:
        return fmean(self._values.get("reward", [0.0]))

    def take(self, batch: Iterable[Group], sampling: Sampling) -> dict[str, float]:
        """The means. With nothing new the last stand, as the batch's would leave out solved tasks.

        Only a first batch that was accepted before a restart has to speak for itself.
        """
        tokens = self._tokens
        if "reward" not in self._values and not self._last:
            for group in batch:
                self.see(group, group.cut_off(sampling))
        if "reward" in self._values:
            self._last = self.summary()
            self._values.clear()
            self._rewards = []
        self._tokens = 0
        return self._last | {"accepted_tokens": tokens}

    def summary(self) -> dict[str, float]:
        """Of the groups that were seen since the last `take`."""
        found = {"total_reward_std": _deviation(self._rewards)}
        for name, values in self._values.items():
            found[name] = fmean(values)
            if name in ("completion_tokens", "terminated_tokens"):
                found |= {f"{name}_min": min(values), f"{name}_max": max(values)}
            if name.startswith("rewards/"):
                found[name.replace("rewards/", "reward_stds/", 1)] = _deviation(values)
        return found


def _deviation(values: Sequence[float]) -> float:
    return stdev(values) if len(values) > 1 else 0.0
