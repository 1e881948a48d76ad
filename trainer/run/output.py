"""A config's `output_dir`, which gets a copy of the result."""

import os
from pathlib import Path

from node.errors import UserError
from trainer.config import Config
from trainer.run.card import has_card


def check_output(config: Config) -> None:
    """Refuses at the start what could not be written at the end, or would cost other weights."""
    if not config.output_dir:
        return
    folder = Path(config.output_dir)
    nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UserError(f"output_dir: {nearest} is not a folder that you may write to")
    starts_from = [config.model, config.lora.adapter if config.lora else None]
    if any(each and Path(each).resolve() == folder.resolve() for each in starts_from):
        raise UserError("output_dir must be another folder than the one that the run starts from")
    if any(folder.glob("*.safetensors")) and not has_card(folder):
        raise UserError(
            f"output_dir: {folder} holds weights that are no run's result; name another"
        )
