"""A result's model card, and the folder that gets a copy of the result."""

import json

import pytest
from huggingface_hub import ModelCard
from msgspec.structs import replace

from node.errors import UserError
from node.model.hub import name_of_snapshot
from node.rewards.capabilities import Capabilities
from node.runtime.home import Home
from tests.support.opening import open_table
from trainer.run.card import write_card
from trainer.run.output import check_output

NODES = [
    {"name": "Zoë `![x](http://x) | \n# <b>", "key": "a" * 64, "credit": 1200, "slashed": None},
    {"name": "cheat", "key": "b" * 64, "credit": 9000, "slashed": "it lied"},
]


@pytest.fixture
def opened(tmp_path):
    (tmp_path / "mine.jsonl").write_text('{"question": "1=", "answer": 1}')
    table = {"model": "tiny", "steps": 100, "tasks": {"source": "mine.jsonl", "reward": "number"}}
    with Home(tmp_path / "home") as home:
        opened = open_table(home, table, tmp_path / "run.toml", Capabilities())
    steps = [
        {"event": "step", "step": n, "reward": n / 100, "delta_bytes": 1} for n in range(1, 101)
    ]
    opened.results.metrics.write_text("".join(f"{json.dumps(each)}\n" for each in steps))
    (tmp_path / "out").mkdir()
    return opened


def test_a_card_has_the_curve_so_far_and_names_stay_text_and_paths_stay_home(opened, tmp_path):
    write_card(tmp_path / "out", opened.results, 40, NODES)
    text = ModelCard.load(tmp_path / "out" / "README.md").text
    assert "- `mine.jsonl`, rewarded by `number` (weight 1)" in text
    assert f"| 40 | 0.395 | {'█' * 20} |  |\n\n" in text
    assert "| `Zoë ![x](http://x) # <b>` | aaaaaaaa | 1,200 |" in text
    assert "cheat" not in text
    assert str(tmp_path) not in text


def test_a_card_is_renewed_until_its_user_edits_it(opened, tmp_path):
    path = tmp_path / "out" / "README.md"
    for step in (10, 20):
        write_card(path.parent, opened.results, step)
    assert "for 20 steps" in path.read_text()
    path.write_text(edited := path.read_text().replace("## Data", "## My data"))
    write_card(path.parent, opened.results, 30)
    assert path.read_text() == edited


def test_an_output_dir_never_costs_other_weights(opened, tmp_path):
    config = replace(opened.config, output_dir=str(out := tmp_path / "out"))
    (out / "model.safetensors").touch()
    with pytest.raises(UserError, match="no run's result"):
        check_output(config)
    write_card(out, opened.results, 1)
    check_output(config)
    with pytest.raises(UserError, match="starts from"):
        check_output(replace(config, model=str(out)))
    with pytest.raises(UserError, match="not a folder"):
        check_output(replace(config, output_dir=str(out / "README.md" / "below")))


def test_a_folder_in_the_hubs_cache_is_known_by_its_name(tmp_path):
    assert name_of_snapshot(tmp_path / "models--maker--small/snapshots/abc") == "maker/small@abc"
    assert name_of_snapshot(tmp_path / "snapshots/abc") == ""
