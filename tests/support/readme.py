"""The README's first screen, for three steps of the tiny model."""

import os
import re
import subprocess
from pathlib import Path

_TEXT = (Path(__file__).parents[2] / "README.md").read_text()
_TEXT = _TEXT.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "tiny")
_TEXT = re.sub(r'(steps"?(?::| =)) 20', r"\1 3", _TEXT)


def block(language, holding=""):
    return next(b for b in re.findall(rf"(?s)```{language}\n(.*?)```", _TEXT) if holding in b)


def check_the_readmes_python(folder, python):
    (folder := folder / "project").mkdir()
    (folder / "tasks.jsonl").write_text(block("json"))
    (folder / "train.py").write_text(script := block("python"))
    assert len(script.splitlines()) <= 15
    for name in ("trainer", "node"):
        (folder / f"{name}.py").write_text("raise SystemExit('this is the user\\'s own')")
    environment = os.environ | {"XDG_DATA_HOME": str(folder)}
    done = subprocess.run([python, "train.py"], cwd=folder, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr
    *progress, last = done.stdout.decode().splitlines()
    reward, model = last.split()
    assert any(line.startswith("step 3: reward") for line in progress)
    assert -1 < float(reward) < 0
    assert Path(model, "model.safetensors").exists()
