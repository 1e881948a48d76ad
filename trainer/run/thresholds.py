"""A run's thresholds: its config's, the built-in ones, or those widened by a calibration."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import replace

import msgspec
from msgspec.structs import replace as replace_field

from node.compute.launch import start_calibration
from node.engines.choice import EngineChoice
from node.errors import UserError
from node.model.precision import TINY_MODEL
from node.model.traits import is_mixture
from node.proof.calibration import suggest, widest
from node.proof.thresholds import PROFILES, at_temperature
from node.protocol.fields import MiB
from node.protocol.run import Sampling, recipe_of
from node.protocol.thresholds import Thresholds
from node.runtime.child import Child, ChildFailed
from node.runtime.files import write_atomically
from node.runtime.nesting import parse_json
from node.runtime.reading import read_limited
from node.runtime.stored import read_or_set_aside
from trainer.config import Config
from trainer.state.results import Results

#: The models that the built-in profiles were measured on, on a CPU.
PROFILED = (TINY_MODEL, "HuggingFaceTB/SmolLM2-135M-Instruct")
_FILE = "thresholds.json"
# A quarter of one of the paper's steps, and only at a run's first start.
_SECONDS = 300.0

log = logging.getLogger(__name__)


class _StoredThresholds(msgspec.Struct):
    """`devices` are the kinds of device on which they were measured."""

    thresholds: Thresholds
    devices: tuple[str, ...] = ("cpu",)
    version: int = 1


def has_profile(model: str, sampling: Sampling, device: str) -> bool:
    """Whether the built-in thresholds were measured on this very case."""
    return model in PROFILED and device == "cpu" and not sampling.candidates


async def find_thresholds(
    config: Config,
    results: Results,
    engine: EngineChoice,
    prompts: Sequence[tuple[int, ...]],
    device: str,
) -> Thresholds:
    """The thresholds for a run. Call it before the learner takes the device.

    `prompts` are some of the run's, if it has any. `device` is the kind that `engine` computes on.
    """
    sampling = recipe_of(results.run).sampling
    if not (config.verification.thresholds or has_profile(config.model, sampling, device)):
        stored = read_or_set_aside(results.folder / _FILE, _StoredThresholds)
        is_measured = stored and device in stored.devices
        if not is_measured and (own := await _calibrated(config, results, engine, prompts)):
            _store(results, stored, own, device)
    return known_thresholds(config, results)


def known_thresholds(config: Config, results: Results) -> Thresholds:
    """Those that need no further measurement."""
    recipe = recipe_of(results.run)
    found = config.verification.thresholds
    if found is None:
        found = at_temperature(PROFILES[recipe.precision], recipe.sampling.temperature)
        # One machine shows less noise than two between them, so it never narrows them.
        if stored := read_or_set_aside(results.folder / _FILE, _StoredThresholds):
            found = widest(found, stored.thresholds)
    settings = parse_json(read_limited(results.description / "config.json", 16 * MiB))
    return replace_field(found, mixture=True) if is_mixture(settings) else found


async def _calibrated(
    config: Config, results: Results, engine: EngineChoice, prompts: Sequence[tuple[int, ...]]
) -> Thresholds | None:
    recipe = recipe_of(results.run)
    precision = recipe.precision
    sampling = recipe.sampling
    log.info("measuring how the model rounds in %s, for up to about %g s", precision, _SECONDS)
    choice = replace(engine, name="torch", tensor_parallel=1)  # vLLM takes minutes to start.
    tokenizer = results.description / "tokenizer.json"
    try:
        with Child(
            start_calibration,
            config.model,
            precision,
            choice,
            sampling.temperature,
            config.seed,
            tokenizer,
            sampling.candidates,
        ) as child:
            sample = await asyncio.to_thread(
                child.remote.sample, prompts, sampling.max_tokens, _SECONDS
            )
    except (ChildFailed, UserError) as failure:
        if isinstance(failure, UserError) and not results.database.exists():  # It must resume.
            raise
        log.warning(
            "could not calibrate the model (%s), so the built-in thresholds apply, which honest "
            "workers may fail in practice; pass --max-memory, or give verification.thresholds",
            failure,
        )
        return None
    tokens = sum(tokens for _, tokens in sample.honest)
    log.info("calibrated on %d tokens; see %s", tokens, results.folder / _FILE)
    return suggest(sample)


def _store(
    results: Results, earlier: _StoredThresholds | None, own: Thresholds, device: str
) -> None:
    """A run that has moved to another kind of device keeps room for its earlier members."""
    stored = _StoredThresholds(own, (device,))
    if earlier:
        stored = _StoredThresholds(widest(earlier.thresholds, own), (*earlier.devices, device))
    write_atomically(results.folder / _FILE, msgspec.json.format(msgspec.json.encode(stored)))
