"""From a run's config to the plain settings that `node.model` takes."""

from pathlib import Path

from node.model.logprobs import ScoringSettings
from node.model.memory.training import TrainingLoad
from node.model.precision import choose_precision
from trainer.config import Config
from trainer.learner.ranks import Ranks


def scoring_settings(config: Config, ranks: Ranks) -> ScoringSettings:
    return ScoringSettings(
        precision=choose_precision(config.precision, config.model),
        temperature=config.sampling.temperature,
        device=ranks.device,
        ranks=ranks.count,
        checkpoints_activations=config.training.activation_checkpointing,
        seed=config.seed,
        first_adapter=Path(config.lora.adapter) if config.lora and config.lora.adapter else None,
    )


def training_load(config: Config, prompt_tokens: int, answer_tokens: int) -> TrainingLoad:
    return TrainingLoad(
        groups_per_step=config.training.groups_per_step,
        updates_per_step=config.training.updates,
        group_size=config.sampling.group_size,
        prompt_tokens=prompt_tokens,
        answer_tokens=answer_tokens,
        micro_batch_tokens=config.training.micro_batch_tokens,
        checkpoints_activations=config.training.activation_checkpointing,
        has_kl_term=config.training.kl_coefficient > 0,
        lora=config.lora,
        in_int4=bool(config.quantization),
    )
