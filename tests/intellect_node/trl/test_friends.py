"""A friend joins a script's run with the printed line, and the file of its tools."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from tests.support.beside_trl import EXAMPLES

SCRIPT = (EXAMPLES / "tools.py").read_text().partition("args = GRPOConfig(")[0]
SCRIPT += """
import intellect_node

LISTEN = "/ip4/127.0.0.1/tcp/0"
config = {"model": model, "steps": 2, "output_dir": "out", "lora": {"rank": 2}}
config["sampling"] = {"group_size": 4, "max_tokens": 96}
config["training"] = {"groups_per_step": 1, "online_filter": False}
intellect_node.train(config, [is_right], 0, tasks=dataset, tools=[multiply], listen=LISTEN)
"""


@pytest.mark.soak
def test_a_friend_plays_every_episode_and_the_result_names_it(model, commands):
    Path("train.py").write_text(SCRIPT)
    line = [sys.executable, "train.py", model]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as owner:
        try:
            printed = next(each for each in owner.stdout if each.startswith("A friend can join"))
            join = shlex.split(printed.partition(": ")[2])
            commands.start("friend", "node", *join[1:], "--name", "attic")
            assert "Finished" in owner.communicate()[0]
        finally:
            owner.terminate()
    assert owner.returncode == 0
    assert "`attic`" in ModelCard.load("out/README.md").text
    assert Path("out/adapter_model.safetensors").exists()
