"""The built distributions, in a new environment outside the checkout, with no compiler."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.commands import Commands
from tests.support.readme import check_the_readmes_python
from tests.support.waiting import wait_for

ROOT = Path(__file__).parents[1]

pytestmark = pytest.mark.timeout(900)


def uv(*arguments, cwd):
    sources = [f"--find-links={each}" for each in os.environ.get("PIP_FIND_LINKS", "").split()]
    sources += [f"--default-index={each}" for each in os.environ.get("PIP_INDEX_URL", "").split()]
    command = [Path(sys.executable).with_name("uv"), *arguments, *sources, "--quiet"]
    subprocess.run(command, cwd=cwd, env=os.environ | {"CC": "false"}, check=True)


def install(*requirements, cwd):
    uv("venv", "--allow-existing", "--python", sys.executable, cwd=cwd)
    pins = ("--overrides", ROOT / "overrides.txt", "--constraint", ROOT / "constraints.txt")
    uv("pip", "install", "--python", ".venv", *pins, *requirements, cwd=cwd)


@pytest.fixture(autouse=True)
def outside_the_checkout(monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)


def simulate_tiny(folder, *options):
    commands = Commands(folder, folder / ".venv" / "bin")
    report = commands.json("sim", "run", "tiny", "--dir", "run", *options)[-1]
    assert "function draw(" in Path(report["dashboard"]).read_text()
    return report


@pytest.mark.slow
def test_the_base_install_relays_without_torch_and_the_extra_trains(tmp_path):
    uv("build", ROOT, "--out-dir", "dist", cwd=tmp_path)  # The wheel is built from the sdist.
    (wheel,) = tmp_path.glob("dist/*.whl")
    install(wheel, cwd=tmp_path)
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

    install(f"{wheel}[compute]", cwd=tmp_path)
    check_the_readmes_python(tmp_path, tmp_path / ".venv" / "bin" / "python")
    assert len(simulate_tiny(tmp_path, "--steps", 2)["history"]) == 2


@pytest.mark.soak
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")
def test_an_install_from_a_git_url_trains(tmp_path):
    install(f"intellect-node[compute] @ git+{ROOT.as_uri()}", cwd=tmp_path)
    assert simulate_tiny(tmp_path)["eval_after"] >= 0.9
