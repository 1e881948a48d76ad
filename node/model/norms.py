"""RMS norms in torch's fused kernel. The library's take eight kernels each.

Each still rounds where its architecture's own does, so a GPU and a CPU agree as well as before.
A pass that needs a gradient takes the library's, since not every device has the kernel for that.
"""

from functools import partial
from typing import Any

import torch
from torch.nn.functional import rms_norm
from transformers import PreTrainedModel


def fuse_norms(model: PreTrainedModel) -> None:
    """For a model of an architecture that takes our attention."""
    kind = model.config.model_type
    for module in model.modules():
        if not type(module).__name__.endswith("RMSNorm"):
            continue
        if kind.startswith("gemma"):
            vars(module)["_norm"] = partial(_either, module._norm, _without_weight, module)
        else:
            fused = _rounded_last if kind == "olmo2" else _rounded_first
            module.forward = partial(_either, module.forward, fused, module)


def _either(own: Any, fused: Any, norm: Any, hidden: torch.Tensor) -> Any:
    return own(hidden) if hidden.requires_grad else fused(norm, hidden)


def _rounded_first(norm: Any, hidden: torch.Tensor) -> torch.Tensor:
    return rms_norm(hidden, hidden.shape[-1:], eps=norm.variance_epsilon).mul_(norm.weight)


def _rounded_last(norm: Any, hidden: torch.Tensor) -> torch.Tensor:
    return rms_norm(hidden, hidden.shape[-1:], norm.weight, norm.variance_epsilon)


def _without_weight(norm: Any, hidden: torch.Tensor) -> torch.Tensor:
    return rms_norm(hidden, hidden.shape[-1:], eps=norm.eps)
