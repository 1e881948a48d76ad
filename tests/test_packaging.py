"""The built distributions, in a new environment outside the checkout, with no compiler."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.commands import Commands
from tests.support.waiting import wait_for

ROOT = Path(__file__).parents[1]


def uv(*arguments, cwd):
    sources = [f"--find-links={each}" for each in os.environ.get("PIP_FIND_LINKS", "").split()]
    sources += [f"--default-index={each}" for each in os.environ.get("PIP_INDEX_URL", "").split()]
    command = [Path(sys.executable).with_name("uv"), *arguments, *sources, "--quiet"]
    subprocess.run(command, cwd=cwd, env=os.environ | {"CC": "false"}, check=True)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_base_install_relays_without_torch_and_the_extra_trains(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    uv("build", ROOT, "--out-dir", "dist", cwd=tmp_path)  # The wheel is built from the sdist.
    (wheel,) = tmp_path.glob("dist/*.whl")
    uv("venv", "--python", sys.executable, cwd=tmp_path)
    overrides = ("--overrides", ROOT / "overrides.txt")
    install = ("pip", "install", "--python", ".venv", "--compile-bytecode", *overrides)
    uv(*install, wheel, cwd=tmp_path)
    assert not list(tmp_path.glob(".venv/lib/*/site-packages/torch"))

    commands = Commands(tmp_path, tmp_path / ".venv" / "bin")
    try:
        assert commands.run("node", "--version").stdout.strip() in wheel.name
        assert "intellect-node[compute]" in commands.mistake("sim", "run", "tiny")
        assert "intellect-node[compute]" in commands.mistake("node", "start", "--role", "inference")
        joining = commands.bootstrap()
        (step := tmp_path / "models" / "step_0").mkdir(parents=True)
        (step / "model.safetensors").write_bytes((2).to_bytes(8, "little") + b"{}")
        (step / "stable").touch()
        commands.start("owner", "trainer", "publish", "models", *joining)
        commands.start("relay", "node", "start", *joining)
        wait_for(lambda: "serving policy 0" in commands.status("relay").get("activity", ""))
    finally:
        commands.stop()

    uv(*install, "--constraint", ROOT / "constraints.txt", f"{wheel}[compute]", cwd=tmp_path)
    result = commands.run("sim", "run", "tiny", "--dir", "run", "--json")
    report = json.loads(result.stdout.splitlines()[-1])
    assert report["eval_after"] >= 0.9
    assert "function draw(" in Path(report["dashboard"]).read_text()
