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
from node.model.traits import is_mixture
from node.proof.calibration import suggest, widest
from node.proof.thresholds import PROFILES, at_temperature
from node.protocol.fields import MiB
from node.protocol.run import recipe_of
from node.protocol.thresholds import Thresholds
from node.runtime.child import Child, ChildFailed
from node.runtime.files import write_atomically
from node.runtime.nesting import parse_json
from node.runtime.reading import read_limited
from node.runtime.stored import read_or_set_aside
from trainer.config import TINY_MODEL, Config
from trainer.state.results import Results

#: The models that the built-in profiles were measured on.
PROFILED = (TINY_MODEL, "HuggingFaceTB/SmolLM2-135M-Instruct")
_FILE = "thresholds.json"
# A quarter of one of the paper's steps, and only at a run's first start.
_SECONDS = 300.0

log = logging.getLogger(__name__)


class _Stored(msgspec.Struct):
    thresholds: Thresholds
    version: int = 1


async def find_thresholds(
    config: Config, results: Results, engine: EngineChoice, prompts: Sequence[tuple[int, ...]]
) -> Thresholds:
    """Call it before the learner takes the device. `prompts` are some of the run's, if any."""
    recipe, found = recipe_of(results.run), config.verification.thresholds
    sampling = recipe.sampling
    if found is None:
        found = at_temperature(PROFILES[recipe.precision], sampling.temperature)
        if config.model not in PROFILED and (
            own := await _calibrated(config, results, engine, prompts)
        ):
            # One machine shows less noise than there is between two, so it never narrows them.
            found = widest(found, own)
    settings = parse_json(read_limited(results.description / "config.json", 16 * MiB))
    return replace_field(found, mixture=True) if is_mixture(settings) else found


async def _calibrated(
    config: Config, results: Results, engine: EngineChoice, prompts: Sequence[tuple[int, ...]]
) -> Thresholds | None:
    path, recipe = results.folder / _FILE, recipe_of(results.run)
    if stored := read_or_set_aside(path, _Stored):
        return stored.thresholds
    precision, sampling = recipe.precision, recipe.sampling
    log.info("measuring how the model rounds in %s, for up to about %g s", precision, _SECONDS)
    choice = replace(engine, name="torch", tensor_parallel=1)  # vLLM takes minutes to start.
    tokenizer = results.description / "tokenizer.json"
    model = (config.model, precision, choice, sampling.temperature, config.seed, tokenizer)
    try:
        with Child(start_calibration, *model) as child:
            limits = (sampling.max_tokens, _SECONDS)
            survey = await asyncio.to_thread(child.remote.survey, prompts, *limits)
    except (ChildFailed, UserError) as failure:
        if isinstance(failure, UserError) and not results.database.exists():  # It must resume.
            raise
        log.warning(
            "could not calibrate the model (%s), so the built-in thresholds apply, which honest "
            "workers may fail in practice; pass --max-memory, or give verification.thresholds",
            failure,
        )
        return None
    found = suggest(survey)
    write_atomically(path, msgspec.json.format(msgspec.json.encode(_Stored(found))))
    log.info("calibrated on %d tokens; see %s", sum(n for _, n in survey.honest), path)
    return found
