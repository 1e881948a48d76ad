"""A run's events as the entries of TRL's `log_history`."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from intellect_node._command import Event
from intellect_node._trl.settings import Clock

Entry = dict[str, Any]

# TRL's names, by ours.
_OF_SAMPLES = {
    "completion_tokens": "completions/mean_length",
    "completion_tokens_min": "completions/min_length",
    "completion_tokens_max": "completions/max_length",
    "truncated": "completions/clipped_ratio",
    "reward": "reward",
    "total_reward_std": "reward_std",
    "filtered": "frac_reward_zero_std",
    "tool_calls": "tools/call_frequency",
    "entropy": "entropy",
    "kl": "kl",
}
_OF_TERMINATED = {
    "terminated_tokens": "completions/mean_terminated_length",
    "terminated_tokens_min": "completions/min_terminated_length",
    "terminated_tokens_max": "completions/max_terminated_length",
}
_SIDES = ("low_mean", "low_min", "high_mean", "high_max")


def as_trls(metrics: Mapping[str, float]) -> Entry:
    """The metrics of some samples."""
    entry = {theirs: metrics[ours] for ours, theirs in _OF_SAMPLES.items() if ours in metrics}
    entry |= {theirs: metrics.get(ours, 0.0) for ours, theirs in _OF_TERMINATED.items()}
    if "tool_calls" in metrics:
        entry["tools/failure_frequency"] = metrics["tool_errors"] / (metrics["tool_calls"] or 1)
    for name, value in metrics.items():
        kind, _, own = name.partition("/")
        renamed = {
            "rewards": f"rewards/{own}/mean",
            "reward_stds": f"rewards/{own}/std",
            "logged": own,
        }
        if kind in renamed:
            entry[renamed[kind]] = value
    return entry


def prefixed(entry: Entry, prefix: str) -> Entry:
    return {f"{prefix}_{name}": value for name, value in entry.items()}


class History:
    """Makes an entry whenever TRL would log one, of the means since the last."""

    def __init__(self, clock: Clock) -> None:
        self.steps: list[Event] = []
        self._clock = clock
        self._logged = 0
        self._tokens = 0.0

    def entry_for(self, event: Event) -> Entry | None:
        clock, args = self._clock, self._clock.args
        match event.get("event"):
            case "step":
                self.steps.append(event)
                samples = clock.groups * args.num_generations
                self._tokens += samples * (
                    event.get("prompt_tokens", 0) + event["completion_tokens"]
                )
                is_first = event["step"] == 1 and args.logging_first_step
                if is_first or _is_due(event["step"], clock.every("logging")):
                    recent = self.steps[self._logged :]
                    self._logged = len(self.steps)
                    return self._of_steps(recent) | self.moment(event["step"])
            case "evaluation" if "samples" in event:
                step = event["step"]
                is_of_the_start = not self.steps or step < self.steps[0]["step"]
                if args.eval_on_start if is_of_the_start else clock.every("eval"):
                    return prefixed(as_trls(event["samples"]), "eval") | self.moment(step)
        return None

    def moment(self, batches: int) -> Entry:
        updates = batches * self._clock.updates_in_a_batch
        return {"epoch": updates / self._clock.updates_in_an_epoch, "step": updates}

    def _of_steps(self, steps: Sequence[Event]) -> Entry:
        entries = [self._of_step(each) for each in steps]
        names = dict.fromkeys(name for each in entries for name in each)
        means = {name: fmean(each[name] for each in entries if name in each) for name in names}
        latest = {
            name: steps[-1][name] for name in ("grad_norm", "learning_rate") if name in steps[-1]
        }
        return means | latest | {"num_tokens": round(self._tokens)}

    def _of_step(self, step: Event) -> Entry:
        updates = self._clock.updates_in_a_batch
        entry = as_trls(step) | {"step_time": step["seconds"] / updates}
        if self._clock.args.scale_rewards == "batch":  # TRL then looks at the batch's deviation.
            entry["frac_reward_zero_std"] = float(not entry.get("reward_std"))
        if "loss" not in step:  # Its update was not finite.
            return entry
        if self._clock.args.loss_type == "cispo":
            clipped = {"cispo_clip_ratio": step["clip_ratio"]}
        else:
            clipped = {"clip_ratio/region_mean": step["clip_ratio"]}
            if updates == 1:  # Every ratio is then 1. Otherwise the two sides are not told apart.
                clipped |= {f"clip_ratio/{each}": 0.0 for each in _SIDES}
        return {"loss": step["loss"]} | entry | clipped


def _is_due(step: int, every: int) -> bool:
    return bool(every) and step % every == 0
