"""Penalties on a completion's length, which come off the task's reward."""

from dataclasses import replace

from node.proof.rollouts import Completion, Group
from node.protocol.run import Sampling, Target
from trainer.config import LengthConfig


def with_length_penalty(group: Group, target: Target | None, alpha: float) -> Group:
    """Take off the paper's alpha x |target - length|. The learner needs no proofs, so those go."""
    bare = group.without_proofs()
    if target is None:
        return bare
    misses = [abs(target.tokens - len(each.tokens)) for each in bare.completions]
    totals = [reward - alpha * miss for reward, miss in zip(bare.rewards, misses, strict=True)]
    return Group(bare.slot, bare.prompt, bare.completions, tuple(totals))


def with_overlong_penalty(group: Group, sampling: Sampling, rules: LengthConfig) -> Group:
    """All of it for a truncated sample. As in DAPO, it may grow over the last tokens allowed."""

    def share(sample: Completion) -> float:
        beyond = sample.length - (sampling.max_tokens - rules.overlong_tokens)
        return 1.0 if sample.is_cut_off(sampling) else max(0, beyond) / (rules.overlong_tokens or 1)

    pairs = zip(group.rewards, group.completions, strict=True)
    totals = (reward - rules.overlong_penalty * share(each) for reward, each in pairs)
    return replace(group, rewards=tuple(totals))
