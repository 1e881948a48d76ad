from node.proof.thresholds import PROFILES
from trainer.config import load_config


def test_calibrate_prints_thresholds_that_a_config_takes(commands, tiny):
    result = commands.run("node", "calibrate", tiny.folder, "--groups", 4, "--tokens", 40)
    assert "4 of 4 groups pass the built-in bf16 profile" in result.stdout, result.stderr
    path = commands.folder / "run.toml"
    path.write_text('model = "tiny"\nsteps = 1\ntasks.source = "tiny"\n' + result.stdout)
    noise = load_config(path).verification.thresholds.noise
    assert PROFILES["fp32"].noise.worst_margin <= noise.worst_margin < 0.5


def test_a_folder_that_is_no_model_says_so(commands):
    assert "lacks tokenizer.json" in commands.mistake("node", "calibrate", ".")
