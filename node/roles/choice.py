"""`--role auto`."""

from node.protocol.fields import GiB
from node.protocol.peer import Hardware, Role
from node.protocol.run import Recipe
from node.rewards.abilities import BUILT_IN

# For the libraries, the KV cache and the logits, beside a quarter of the weights' size.
_OVERHEAD = 1 * GiB


def memory_needed(recipe: Recipe) -> int:
    weights = recipe.model.parameters * (4 if recipe.precision == "fp32" else 2)
    return weights * 5 // 4 + _OVERHEAD


def choose_role(
    recipe: Recipe | None,
    hardware: Hardware,
    has_compute: bool,
    rewards: tuple[str, ...] = BUILT_IN,
) -> tuple[Role, str]:
    """A role, and why. Every run is short of inference, so a machine that can do it does."""
    if recipe is None:
        return "relay", "the run only publishes checkpoints"
    if not has_compute:
        return "relay", "the 'compute' extra is not installed"
    if not any(source.reward in rewards for source in recipe.sources):
        return "relay", "this node has none of the run's reward functions"
    needed, has = memory_needed(recipe), hardware.gpu_memory or hardware.memory
    sizes = f"the model needs {needed / GiB:.1f} GiB, and {hardware.gpu or 'this machine'}"
    return "inference" if has >= needed else "relay", f"{sizes} has {has / GiB:.1f}"
