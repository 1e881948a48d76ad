"""The ways into this package from a command. Each imports torch only when it is called."""

from pathlib import Path

from trainer.model.lora_spec import LoraSpec


def follow_rank0() -> None:
    from trainer.learner.rank0 import follow

    follow()


def export_saved_state(
    folder: Path,
    description: Path,
    target: Path,
    lora_spec: LoraSpec | None,
    merged: bool,
    in_fp32: bool,
) -> None:
    from trainer.learner import saved_state

    saved_state.export_saved_state(folder, description, target, lora_spec, merged, in_fp32)


def export_policy(
    policy: Path, description: Path, target: Path, lora_spec: LoraSpec, merged: bool
) -> None:
    from trainer.model.adapter_files import export_adapted

    export_adapted(policy, description, lora_spec, target, merged)
