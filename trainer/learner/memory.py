"""Whether a run fits the trainer's devices."""

import psutil
import torch

from node.engines.model import DTYPES
from node.errors import UserError
from node.protocol.fields import GiB
from node.protocol.run import Precision
from trainer.config import Config
from trainer.learner.ranks import Ranks
from trainer.learner.starting_model import StartingModel


def check_memory(
    starting: StartingModel, config: Config, precision: Precision, ranks: Ranks
) -> None:
    """Counts weights, gradients, Adam's two moments and the reference, but no activations."""
    reference = DTYPES[precision].itemsize if config.training.kl_coefficient else 0
    needed = starting.outline.num_parameters() * (16 + reference) / ranks.count
    if ranks.device.type == "cuda":
        has = torch.cuda.get_device_properties(ranks.device).total_memory
    else:
        has = psutil.virtual_memory().total // ranks.local_count
    if needed > has:
        raise UserError(
            f"model: training {starting.name!r} takes over {needed / GiB:.1f} GiB on each of "
            f"{ranks.count} devices, which have {has / GiB:.1f}; choose a smaller model, "
            "start more ranks with torchrun, or set training.kl_coefficient = 0"
        )
