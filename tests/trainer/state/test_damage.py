"""The files of a trainer's home that its commands read."""

import pytest

from node.errors import UserError
from node.net.heads import Heads
from node.protocol.envelope import Key
from node.protocol.run import Run
from node.runtime.stored import read_json
from tests.support.damage import DAMAGE
from tests.support.network import head_record
from trainer.state.control_file import ControlFile
from trainer.state.results import find_results

ODD = DAMAGE | {
    "odd values": b'{"version": 1, "url": "http://127.0.0.1:x", "token": "a", '
    b'"run": "AAAA", "seed": 0, "started": 0}'
}


@pytest.mark.parametrize("damage", ODD)
def test_a_damaged_run_is_never_taken_for_an_absent_one(tmp_path, damage):
    folder = tmp_path / "results" / "a"
    folder.mkdir(parents=True)
    (folder / "run.json").write_bytes(ODD[damage])
    with pytest.raises(UserError, match=r"run\.json is damaged.*restore it from a backup"):
        find_results(tmp_path, None)


@pytest.mark.parametrize("damage", ODD)
def test_a_damaged_control_file_says_how_to_get_a_new_one(tmp_path, damage):
    (tmp_path / "control.json").write_bytes(ODD[damage])
    with pytest.raises(UserError, match=r"control\.json is damaged.*writes it anew"):
        read_json(tmp_path / "control.json", ControlFile)


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_head_gives_way_to_the_next(tmp_path, damage):
    owner = Key()
    run = owner.sign(Run("test", "0" * 64, None))
    (tmp_path / "head").write_bytes(DAMAGE[damage])
    raw = owner.sign(head_record(1), run.digest).raw
    assert Heads(run, tmp_path / "head").offer(raw)
    assert (tmp_path / "head").read_bytes() == raw
