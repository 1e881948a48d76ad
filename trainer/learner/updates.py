"""From a batch to its updates, whose samples carry all that the loss needs. No torch."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from node.proof.logprobs import TOKEN_SIZE
from node.proof.rollouts import Group
from node.protocol.gradients import LossSettings, WeightedSample
from node.protocol.run import Sampling
from trainer.config import TrainingConfig

#: An update is tried on this many of its samples, to see whether it has wrecked the weights.
PROBED_SAMPLES = 8
# Keeps a group whose rewards barely differ from having huge advantages.
_STD_FLOOR = 1e-4

#: A group, and the advantage of each of its samples.
_Judged = tuple[Group, list[float]]


@dataclass(frozen=True)
class Update:
    """The part of a batch that one step of the optimizer learns from. They count from 0."""

    number: int
    #: Those that are not masked.
    samples: Sequence[WeightedSample]
    #: The sum of the weights of all their tokens.
    weight: float
    #: The mean size of an advantage.
    advantage: float


def updates_of(
    batch: Sequence[Group], rules: TrainingConfig, sampling: Sampling | None
) -> list[Update]:
    """Only a loss that goes by the limit on lengths needs `sampling`."""
    advantages = compute_advantages([group.rewards for group in batch], rules.reward_scale)
    judged = list(zip(batch, advantages, strict=True))
    return [_update(n, judged[n :: rules.updates], rules, sampling) for n in range(rules.updates)]


def mean_metrics(of_updates: Sequence[dict[str, float]]) -> dict[str, float]:
    """A step's metrics. An update that was not made has none."""
    made = [each for each in of_updates if each]
    names = dict.fromkeys(name for each in made for name in each)
    means = {name: statistics.fmean(each[name] for each in made if name in each) for name in names}
    return means | {"skipped": len(of_updates) - len(made)}


def loss_settings(rules: TrainingConfig) -> LossSettings:
    return LossSettings(
        kind=rules.loss,
        clip_low=rules.clip_low,
        clip_high=rules.clip_high,
        ratio_cap=rules.ratio_cap,
        corrects_for_sampler=rules.ratio == "sampler",
        max_correction=rules.max_correction,
        kl_coefficient=rules.kl_coefficient,
        entropy_coefficient=rules.entropy_coefficient,
        unbiased_kl=rules.unbiased_kl,
    )


def compute_advantages(
    groups: Sequence[Sequence[float]], scale: str = "group"
) -> list[list[float]]:
    """Each reward less its group's mean, over the deviation in the `group` or the `batch`."""
    of_batch = statistics.stdev([reward for group in groups for reward in group])
    found = []
    for rewards in groups:
        mean = statistics.fmean(rewards)
        deviation = statistics.stdev(rewards) if scale == "group" else of_batch
        divisor = 1.0 if scale == "none" else deviation + _STD_FLOOR
        found.append([(reward - mean) / divisor for reward in rewards])
    return found


def token_weights(lengths: Sequence[int], max_tokens: int, loss: str) -> list[float]:
    """For each sample, what each of its tokens counts for. A masked one has the length 0."""

    def divisor(length: int) -> int:
        match loss:
            case "dapo" | "cispo":  # Every token alike, so that long samples count for more.
                return tokens
            case "dr_grpo":  # By a constant, so that no length is favoured.
                return max_tokens * len(lengths)
        return length * len(lengths)  # The mean over a sample, and then over samples.

    tokens = sum(lengths)
    return [1 / divisor(length) if length else 0.0 for length in lengths]


def _update(
    number: int, groups: Sequence[_Judged], rules: TrainingConfig, sampling: Sampling | None
) -> Update:
    lengths = [
        0 if sampling and rules.mask_truncated and each.is_cut_off(sampling) else len(each.tokens)
        for group, _ in groups
        for each in group.completions
    ]
    weights = iter(token_weights(lengths, sampling.max_tokens if sampling else 0, rules.loss))
    samples = [
        WeightedSample(group.prompt, each.tokens, each.observations, advantage, next(weights), logs)
        for group, advantages in groups
        for each, advantage, logs in zip(
            group.completions, advantages, _logprobs(group), strict=True
        )
    ]
    return Update(
        number=number,
        samples=[each for each in samples if each.weight],
        weight=sum(each.weight * len(each.tokens) for each in samples),
        advantage=statistics.fmean(abs(each.advantage) for each in samples),
    )


def _logprobs(group: Group) -> Iterator[bytes]:
    start = 0
    for each in group.completions:
        stop = start + TOKEN_SIZE * len(each.tokens)
        yield group.logprobs[start:stop]
        start = stop
