import json
import subprocess
import sys

import pytest
import torch

from node.runtime.unusable_cards import mismatch
from tests.support.nvml import with_cards

needs_a_cpu_build = pytest.mark.skipif(bool(torch.version.cuda), reason="this torch has CUDA")


@pytest.mark.parametrize(
    ("build", "driver", "card", "cause", "mend"),
    [
        (None, (13, 0), (8, 9), "built without CUDA", "--torch-backend=auto"),
        ((13, 0), (12, 4), (8, 9), "CUDA 13.0, and the driver has 12.4", "--torch-backend=auto"),
        ((13, 0), (13, 0), (6, 1), "no kernels for this card", "--torch-backend=cu126"),
        ((12, 8), (12, 8), (6, 1), "no kernels for this card", "--torch-backend=cu126"),
        ((12, 6), (13, 0), (12, 0), "no kernels for this card", "--torch-backend=auto"),
        ((12, 6), (11, 4), (3, 5), "no build of torch", "so old a card"),
    ],
)
def test_a_card_that_torch_cannot_use_has_a_cause_and_a_cure(build, driver, card, cause, mend):
    said = mismatch(build, driver, card)
    assert cause in said
    assert mend in said


@pytest.mark.parametrize(
    ("build", "driver", "card"),
    [((13, 0), (13, 2), (7, 5)), ((12, 8), (12, 4), (12, 0)), ((12, 6), (13, 0), (6, 1))],
)
def test_a_driver_may_be_older_within_a_major_release(build, driver, card):
    assert mismatch(build, driver, card) is None


def run_node(environment, *arguments):
    command = [sys.executable, "-m", "node", *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=100)


@needs_a_cpu_build
@pytest.mark.parametrize(
    ("fault", "cause"), [(0, "torch cannot use the Card 0"), (18, "restart the machine")]
)
def test_doctor_tells_of_it(tmp_path, fault, cause):
    result = run_node(with_cards(1, tmp_path, fault), "doctor", "--home", tmp_path, "--json")
    checks = {each["check"]: each for each in map(json.loads, result.stdout.splitlines())}
    assert not checks["gpu"]["ok"]
    assert cause in checks["gpu"]["detail"]


@needs_a_cpu_build
def test_auto_takes_the_cpu_and_says_so_and_cuda_is_refused(tmp_path):
    environment = with_cards(1, tmp_path)
    command = ("calibrate", tmp_path / "no model", "--device")
    said = {name: run_node(environment, *command, name).stderr for name in ("auto", "cuda")}
    assert "computing on the CPU, since torch cannot use the Card 0" in said["auto"]
    assert said["cuda"].startswith("error: torch cannot use the Card 0")
    assert all("uv pip install --reinstall-package torch" in each for each in said.values())
