"""A digest of all that the owner gave for a run, taken before any of it is interpreted.

A recipe is derived from this by code that gets corrected, and by a chat template that may name
today's date. So it is this digest, not the recipe, that tells whether a config has changed.
"""

import json

from msgspec.structs import fields, replace

from node.protocol.fields import Digest, digest_of
from node.rewards.abilities import Abilities
from trainer.config import Config, PoolConfig, SourceConfig, Table
from trainer.tasks.sources import hash_source


def origin_of(config: Config, model: Digest, abilities: Abilities) -> Digest:
    """Every key that shapes a run's record must be here. `model` stands for the model's files."""

    def by_content(source: SourceConfig) -> str:
        return source.source and hash_source(source, config.seed, abilities)

    tasks, pool = config.tasks, config.pool
    mix = tuple(replace(each, source=by_content(each)) for each in tasks.mix)
    given = [
        config.name,
        config.seed,
        model,
        config.precision,
        replace(tasks, source=by_content(tasks), mix=mix),
        config.sampling,
        config.length.targets,
        config.length.targets and config.length.sentence,
        config.verification.eos_floor,
        PoolConfig(
            members_only=pool.members_only,
            requires=tuple(sorted({*pool.requires})),
            min_memory_gib=pool.min_memory_gib,
            min_gpu_memory_gib=pool.min_gpu_memory_gib,
        ),
    ]
    return digest_of(json.dumps(given, default=_stated, sort_keys=True).encode())


def _stated(table: Table) -> dict[str, object]:
    """Without the keys that are at their default, so that a new key changes no digest."""
    values = ((field, getattr(table, field.name)) for field in fields(table))
    return {field.name: value for field, value in values if value != field.default}
