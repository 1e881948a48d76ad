"""The paper's length reward: the task's reward, less alpha x |target - length|."""

from node.proof.rollouts import Group
from node.protocol.run import Target


def with_length_penalty(group: Group, target: Target | None, alpha: float) -> Group:
    """The group as the learner gets it, with total rewards and no proofs."""
    bare = group.without_proofs()
    if target is None:
        return bare
    misses = [abs(target.tokens - len(each.tokens)) for each in bare.completions]
    totals = [reward - alpha * miss for reward, miss in zip(bare.rewards, misses, strict=True)]
    return Group(bare.slot, bare.prompt, bare.completions, tuple(totals))
