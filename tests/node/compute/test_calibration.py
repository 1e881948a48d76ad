import itertools

import pytest

from node.compute import calibration
from node.compute.calibration import Calibration
from node.engines.choice import EngineChoice
from node.errors import UserError
from node.proof.thresholds import PROFILES, judge
from tests.support.honest import Worker, calibrated, large_key_biases, surveyed, whole_model
from trainer.config_loading import load_config


def test_calibrate_prints_thresholds_that_a_config_takes(commands, tiny):
    result = commands.run("node", "calibrate", tiny.folder, "--groups", 4, "--tokens", 40)
    assert "4 of 4 groups pass the built-in fp32 profile" in result.stdout, result.stderr
    path = commands.folder / "run.toml"
    path.write_text('model = "tiny"\nsteps = 1\ntasks.source = "tiny"\n' + result.stdout)
    found = load_config(path).verification.thresholds
    assert PROFILES["fp32"].noise.worst_margin <= found.noise.worst_margin < 1
    assert 0 < found.noise.mean_mantissa.bias < found.gross.mean_mantissa.bias
    assert not found.mixture


def test_a_folder_that_is_no_model_says_so(tmp_path):
    with pytest.raises(UserError, match=r"lacks tokenizer\.json"):
        Calibration(str(tmp_path), "fp32", EngineChoice())


@pytest.mark.slow
@pytest.mark.parametrize("precision", PROFILES)
def test_long_honest_groups_pass_thresholds_from_short_ones(tmp_path, precision):
    """`benchmarks/rounding.py` goes on to a sample of 8,000 tokens."""
    folder = whole_model("qwen2", tmp_path, large_key_biases)
    thresholds, worker = calibrated(folder, precision), Worker(folder, precision)
    assigned = [*worker.groups(1, 4, 125), *worker.groups(1, 64, 500)]
    assigned.append(worker.planted(*assigned[0]))
    found = [judge(*each, thresholds).judgement for each in worker.statistics(assigned)]
    assert found == ["accepted", "accepted", "fraud"]


@pytest.mark.parametrize(("value", "cause"), [(4e4, "activations reach"), (1e5, "not finite")])
def test_a_model_that_overflows_in_fp16_or_nearly_does_is_refused(tmp_path, value, cause):
    def enlarge(weights):
        weights["model.embed_tokens.weight"][:, 0] = value

    folder = whole_model("llama", tmp_path, enlarge)
    with pytest.raises(UserError, match=f"overflows in fp16: .*{cause}.*use the precision bf16"):
        surveyed(folder, "fp16", groups=1, tokens=2)
    assert len(surveyed(folder, "bf16", groups=1, tokens=2).honest) == 1


@pytest.mark.parametrize(
    ("seconds", "longest", "lengths"),
    [(0, 32_000, [2]), (3.9, 32_000, [2, 3]), (1000, 12, [2, 8, 12]), (1000, 1, [1])],
)
def test_sampling_keeps_to_its_time_and_to_the_runs_length(
    tmp_path, monkeypatch, seconds, longest, lengths
):
    sample = Calibration(str(whole_model("llama", tmp_path)), "fp32", EngineChoice()).sample
    clock = type("Clock", (), {"monotonic": itertools.count().__next__})  # A second a reading.
    monkeypatch.setattr(calibration, "time", clock)
    honest = sample([(1, 2, 3)], longest, seconds).honest
    assert sorted({tokens // 4 for _, tokens in honest}) == lengths


def test_a_folder_with_another_kind_of_tokenizer_borrows_the_runs(tmp_path):
    folder = whole_model("llama", tmp_path / "model")
    tokenizer = (folder / "tokenizer.json").rename(tmp_path / "tokenizer.json")
    borrowing = Calibration(str(folder), "fp32", EngineChoice(), tokenizer=tokenizer)
    assert len(borrowing.sample([], 1, 0).honest) == 32
    assert not (folder / "tokenizer.json").exists()
