import ast
import subprocess
import sys

import psutil
import pytest

from tests.support.nvml import with_cards

SCRIPT = """
import os, sys
from node.errors import UserError
from node.runtime.hardware import detect_hardware, use_device

detect_hardware()
try:
    name = use_device(sys.argv[1], int(sys.argv[2]))
except UserError as error:
    print(repr(str(error)))
else:
    assert os.environ["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"
    found = detect_hardware()
    print((name, os.environ.get("CUDA_VISIBLE_DEVICES"), found.gpu, found.gpu_memory >> 30))
"""


@pytest.fixture(scope="module")
def three_cards(tmp_path_factory):
    return with_cards(3, tmp_path_factory.mktemp("driver"))


def use(environment, visible, device, count=1):
    environment = environment | ({} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})
    command = [sys.executable, "-c", SCRIPT, device, str(count)]
    return ast.literal_eval(subprocess.check_output(command, env=environment, text=True))


@pytest.mark.parametrize(
    ("visible", "device", "count", "found"),
    [
        (None, "auto", 1, ("auto", None, "Card 0", 10)),
        (None, "cuda:1", 2, ("cuda", "1,2", "Card 1", 20)),
        (None, "cpu", 1, ("cpu", "", "", 0)),
        ("1, 0", "auto", 1, ("auto", "1, 0", "Card 1", 20)),
        ("1,0", "cuda:1", 1, ("cuda", "0", "Card 0", 10)),
        ("GPU-a1", "cuda", 1, ("cuda", "GPU-a1", "Card 1", 20)),
        ("MIG-7", "cuda", 1, ("cuda", "MIG-7", "Card 7", 80)),
        ("2", "cuda", 1, ("cuda", "2", "Card 2", psutil.virtual_memory().total >> 30)),
        ("-1,0", "auto", 1, ("auto", "-1,0", "", 0)),
        ("GPU-a", "auto", 1, ("auto", "GPU-a", "", 0)),
    ],
)
def test_the_card_that_computes_is_the_one_reported(three_cards, visible, device, count, found):
    assert use(three_cards, visible, device, count) == found


@pytest.mark.parametrize(
    ("visible", "device", "count", "message"),
    [
        (None, "gpu", 1, "bad --device 'gpu'; expected auto, cpu, cuda, cuda:N, mps or xpu"),
        (None, "cuda:3", 1, "shows cuda:0 (Card 0), cuda:1 (Card 1), cuda:2 (Card 2)"),
        (None, "cuda:2", 2, "--device cuda:2 with --tensor-parallel 2 cannot be had"),
        ("1,7,0", "cuda:1", 1, "shows cuda:0 (Card 1) with CUDA_VISIBLE_DEVICES='1,7,0'"),
    ],
)
def test_a_device_that_is_not_there_is_refused(three_cards, visible, device, count, message):
    assert message in use(three_cards, visible, device, count)


def test_a_driver_without_cards_is_no_gpu(tmp_path):
    environment = with_cards(0, tmp_path)
    assert use(environment, None, "auto") == ("auto", None, "", 0)
    assert use(environment, None, "cuda").endswith("NVIDIA's driver shows no GPU")
