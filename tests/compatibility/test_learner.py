import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_same_batches_give_the_first_releases_weights(released, tiny, tmp_path, precision):
    rng, job = random.Random(0), tmp_path / "job.json"
    groups = [
        (each.prompt, [c.tokens for c in each.completions], [rng.random() for _ in each.rewards])
        for each in tiny.groups(range(12))
    ]
    training = {"groups_per_step": 4, "optimizer_steps": 2, "learning_rate": 0.01}
    table = {"model": "tiny", "steps": 3, "precision": precision, "tasks": {"source": "tiny"}}
    job.write_text(json.dumps([table | {"training": training}, [groups[n::3] for n in range(3)]]))

    def weights(python, module):
        script, out = Path(__file__).parents[1] / "support" / "learn.py", tmp_path / module
        subprocess.run([*python, script, module, job, tiny.description, out], check=True)
        return torch.load(out)

    before, after = weights([sys.executable, "-P"], "trainer.learner.learner")
    torch.testing.assert_close(
        [before, after], weights(released.python, "trainer.learner"), atol=0, rtol=0
    )
    assert not any(torch.equal(before[name], after[name]) for name in before)
