import random

import pytest

from trainer.metrics.collapse import CollapseWatch


def warnings(name, values):
    watch = CollapseWatch()
    return [each for value in values for each in watch.see({name: value})]


@pytest.mark.parametrize("name", ["grad_norm", "clip_ratio", "entropy"])
def test_a_lasting_rise_warns_once_and_noise_or_a_spike_does_not(name):
    rng = random.Random(0)
    falling = [(1 - step / 200) * rng.uniform(0.95, 1.05) for step in range(100)]
    assert warnings(name, [*falling, 50, *falling[-9:]]) == []
    rise = 0.7 if name == "entropy" else 1.2
    (warning,) = warnings(name, falling + [rise] * 30)
    assert name.rpartition("_")[2] in warning
