import json
import shutil

import msgspec
import pytest
from msgspec.structs import replace

from node.engines.choice import EngineChoice
from node.errors import UserError
from node.proof.calibration import widest
from node.proof.thresholds import PROFILES
from node.protocol.run import Run
from node.runtime.home import Home
from tests.support.honest import whole_model
from tests.support.network import RECIPE
from tests.support.tiny import tiny_config
from trainer.config import VerificationConfig
from trainer.run.thresholds import PROFILED, find_thresholds
from trainer.state.results import create_results


def starting(tmp_path, folder, precision="fp32", **changes):
    """What a trainer does at each start."""
    sampling = replace(RECIPE.sampling, max_tokens=8, temperature=1.0)
    recipe = replace(RECIPE, sampling=sampling, precision=precision)
    with Home(tmp_path / "home") as home:
        results = create_results(home, Run("test", "0" * 64, recipe), 0, folder)
    config = replace(tiny_config(), **{"model": str(folder)} | changes)
    return lambda on="cpu": find_thresholds(config, results, EngineChoice(), [(1, 2, 3)], on)


async def test_another_model_widens_the_profile_once_and_a_resumed_run_keeps_that(tmp_path):
    folder = whole_model("qwen3_moe", tmp_path / "model")
    start = starting(tmp_path, folder)
    found = await start()
    assert found.mixture is True
    assert found.noise.worst_mantissa > PROFILES["fp32"].noise.worst_mantissa
    assert widest(found, PROFILES["fp32"]) == found
    shutil.rmtree(folder)
    assert len([*tmp_path.rglob("thresholds.json")]) == 1
    assert await start() == found


async def test_what_one_machine_finds_never_narrows_the_profile(tmp_path):
    start = starting(tmp_path, whole_model("llama", tmp_path / "model"), "bf16")
    narrow = {"noise": (tight := dict.fromkeys(PROFILES["fp32"].noise.__struct_fields__, 0))}
    stored = {"version": 1, "thresholds": narrow | {"gross": tight}}
    (results,) = tmp_path.glob("home/results/*")
    (results / "thresholds.json").write_text(json.dumps(stored))
    assert await start() == PROFILES["bf16"]


@pytest.mark.parametrize("model", PROFILED)
async def test_a_model_that_the_profiles_were_made_for_is_not_calibrated(tmp_path, tiny, model):
    assert await starting(tmp_path, tiny.description, model=model)() == PROFILES["fp32"]
    assert not any(tmp_path.rglob("thresholds.json"))


async def test_what_was_measured_on_a_cpu_does_not_serve_for_a_gpu(tmp_path):
    start = starting(tmp_path, whole_model("llama", tmp_path / "model"))
    (results,) = tmp_path.glob("home/results/*")
    stored = {"version": 1, "thresholds": msgspec.to_builtins(PROFILES["fp16"])}
    (results / "thresholds.json").write_text(json.dumps(stored))
    assert widest(await start("cuda"), PROFILES["fp16"]) == await start("cuda")
    assert json.loads((results / "thresholds.json").read_text())["devices"] == ["cpu", "cuda"]


async def test_given_thresholds_stand_but_cannot_make_routing_slash(tmp_path):
    rules = VerificationConfig(thresholds=PROFILES["fp16"])
    start = starting(tmp_path, whole_model("qwen3_moe", tmp_path / "model"), verification=rules)
    assert await start() == replace(PROFILES["fp16"], mixture=True)


@pytest.mark.slow
async def test_a_run_in_fp16_is_refused_if_its_model_overflows(tmp_path):
    def enlarge(weights):
        weights["model.embed_tokens.weight"][:, 0] = 1e5

    with pytest.raises(UserError, match="overflows in fp16"):
        await starting(tmp_path, whole_model("llama", tmp_path / "model", enlarge), "fp16")()
