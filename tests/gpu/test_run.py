"""One whole run on the device, from the trainer's start to its result."""

import json
import subprocess
import sys
from importlib.util import find_spec

import pytest
from safetensors.torch import load_file

from tests.support.devices import CPU, DEVICE, IS_REAL_GPU

CONFIG = """
model = "tiny"
steps = {steps}
precision = "fp16"
tasks = {{ source = "tiny", held_out = 4 }}
sampling = {{ group_size = 8, max_tokens = 3 }}
training = {{ groups_per_step = 4, learning_rate = 1e-3, warmup_steps = 0 }}
"""


@pytest.mark.skipif(DEVICE == CPU, reason="the other tests have whole runs on a CPU")
@pytest.mark.skipif(not find_spec("libp2p"), reason="it needs the whole project installed")
def test_a_run_with_a_local_worker_writes_its_model(tmp_path):
    steps = 10 if IS_REAL_GPU else 2
    (tmp_path / "run.toml").write_text(CONFIG.format(steps=steps))
    command = [sys.executable, "-m", "trainer", "start", tmp_path / "run.toml", "--local", "1"]
    command += ["--home", tmp_path / "owner", "--listen", "/ip4/127.0.0.1/tcp/0", "--json"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout.splitlines()[-1])["steps"] == steps
    (weights,) = tmp_path.glob("owner/results/*/model/model.safetensors")
    assert all(each.isfinite().all() for each in load_file(weights).values())
