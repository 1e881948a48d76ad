"""`home-1` was left by a trainer of format 1, with the config in it. Its keys are for tests."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

STORED = Path(__file__).with_name("home-1")
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.fixture(autouse=True)
def home(tmp_path):
    return shutil.copytree(STORED, tmp_path / "home")


def test_its_ledger_verifies(commands):
    assert commands.json("trainer", "ledger", "--home", "home") == EXPECTED["ledger"]


@pytest.mark.slow
def test_it_resumes_and_serves_the_checkpoints_that_it_had_published(commands, home):
    joining = commands.bootstrap()
    _, ready = commands.start("home", "trainer", "start", home / "run.toml", *joining)
    assert (ready["run"], ready["step"]) == (EXPECTED["run"], EXPECTED["step"])
    credit = {
        each["key"]: each["credit"] for each in commands.json("trainer", "nodes", "--home", "home")
    }
    assert credit == EXPECTED["credit"]

    fetch = ("fetch", ready["run"], "--ticket", ready["ticket"], "--out", "fetched", "--home", "f")
    for _ in range(2):  # The second replaces the first, whose settings were put right.
        (fetched,) = commands.json("node", *fetch, *joining)
        assert fetched["manifest"] == EXPECTED["manifest"]
        assert "rope_theta" in json.loads((commands.folder / "fetched" / "config.json").read_text())
    commands.json("trainer", "export", "--home", "home", "--out", "exported")
    ours, theirs = (
        load_file(commands.folder / name / "model.safetensors") for name in ("fetched", "exported")
    )
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
