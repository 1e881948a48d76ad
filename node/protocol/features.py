"""Features: how the protocol grows without harm to the nodes that are already out there.

A node skips the keys that it does not know. In a run that adds one to its recipe, it would work by
the old rules and be slashed for it. So such a run requires a feature, a heartbeat lists those that
its node has, and the owner turns away a node that lacks one. `docs/protocol.md` lists them.
"""

from collections.abc import Collection
from typing import Annotated

from msgspec import Meta

from node.protocol.fields import Name

Features = Annotated[tuple[Name, ...], Meta(max_length=64)]

#: The owner signs even an empty reply, so that no carrier can swallow a call unnoticed.
ACKNOWLEDGEMENTS = "acknowledgements"
#: A worker asks the owner for slots of its own, in place of filling those in the head.
ALLOWANCES = "allowances"
#: The run computes in fp16, which its recipe names in the key `dtype`.
FP16 = "fp16"
#: The model is not one that the first release can run.
ARCHITECTURES = "architectures"
#: Graders see the special tokens that the recipe names in the key `sampling.visible`.
VISIBLE_TOKENS = "visible-tokens"
#: The owner grades: tasks come without answers, and name the grader `owner`.
OWNER_GRADING = "owner-grading"
#: Tasks are drawn by the key `resting` of the policy's manifest.
RESTING_TASKS = "resting-tasks"
#: A policy is a base and an adapter, which is merged into it.
LORA = "lora"
#: A task may name an environment, whose observations come between the model's turns.
EPISODES = "episodes"
#: A node knows the record `unreached`, and how to meet the node that signed it.
MEETINGS = "meetings"

#: What this release can do and the first could not. A name is never taken out or used again.
FEATURES: Features = (
    ACKNOWLEDGEMENTS,
    ALLOWANCES,
    FP16,
    ARCHITECTURES,
    VISIBLE_TOKENS,
    OWNER_GRADING,
    RESTING_TASKS,
    LORA,
    EPISODES,
    MEETINGS,
)


def upgrade_needed(required: Collection[str], has: Collection[str]) -> str | None:
    """What to tell a node that has only these features, if they are too few."""
    if lacking := ", ".join(name for name in required if name not in has):
        return f"this run requires {lacking}, which this node lacks; upgrade intellect-node"
    return None
