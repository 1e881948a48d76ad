"""What a model's config.json says of how it rounds. No torch."""

import re
from collections.abc import Mapping

# Each family has a name of its own for this count, and some are dense where it is 0 or 1.
_COUNT_OF_EXPERTS = re.compile(r"(\w+_)?(n|num)_(local_|routed_)?experts")
# Their activations are known to pass fp16's largest value. Calibration finds any other that does.
_OVERFLOWING = ("gemma", "glm4", "glm-4")


def is_mixture(settings: Mapping[str, object]) -> bool:
    """Whether a router chooses among experts, in the model or in a part with its own settings."""
    for name, value in settings.items():
        if isinstance(value, dict) and is_mixture(value):
            return True
        counts = value if isinstance(value, list) else [value]
        if _COUNT_OF_EXPERTS.fullmatch(name) and any(isinstance(n, int) and n > 1 for n in counts):
            return True
    return False


def is_known_to_overflow(kind: str) -> bool:
    """Whether it overflows in fp16. `kind` is a `model_type`, or failing that the model's name."""
    return any(family in kind.lower() for family in _OVERFLOWING)
