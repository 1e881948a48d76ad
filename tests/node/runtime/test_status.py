from typing import get_args

import pytest

from node.errors import UserError
from node.runtime.concurrency import background
from node.runtime.status import Activity, SideLine, State, Status, read_status
from tests.support.damage import DAMAGE
from tests.support.waiting import eventually


def test_health_goes_by_the_state_whatever_the_text():
    status = Status("key", "name")
    troubled = []
    for state in get_args(State):
        status.doing(Activity(state, "waiting to be slashed"))
        if status.trouble() == "waiting to be slashed":
            troubled.append(state)
    assert troubled == ["cut-off", "stuck", "slashed", "ended"]


def test_a_status_of_the_first_release_opens(tmp_path):
    (tmp_path / "status.json").write_text(
        '{"key": "k", "name": "n", "activity": "x", "version": 1}'
    )
    assert read_status(tmp_path).current == Activity("working", "x")


async def test_a_running_node_mends_its_damaged_status(tmp_path, monkeypatch):
    monkeypatch.setattr("node.runtime.status._WRITE_SECONDS", 0.01)
    status = Status("key", "name")
    path = tmp_path / "status.json"
    async with background(status.keep_written(tmp_path)):
        await eventually(path.exists)
        for content in DAMAGE.values():
            path.write_bytes(content)
            with pytest.raises(UserError, match=r"status\.json is damaged.*writes it anew"):
                read_status(tmp_path)
            await eventually(lambda damage=content: path.read_bytes() != damage)
            assert read_status(tmp_path) == status
            assert (tmp_path / "status.json.damaged").read_bytes() == content


async def test_a_status_from_a_newer_release_is_left_alone(tmp_path):
    (tmp_path / "status.json").write_text('{"version": 2}')
    with pytest.raises(UserError, match="newer release"):
        await Status("key", "name").keep_written(tmp_path)
    assert (tmp_path / "status.json").read_text() == '{"version": 2}'


def test_a_side_role_shows_only_while_it_works_and_hides_no_news_of_the_main_one():
    status = Status("key", "name")
    side = SideLine(status)
    generating, training = Activity("working", "generating"), Activity("working", "training")
    idle, stuck = Activity("waiting", "waiting for a job"), Activity("stuck", "the disk is full")
    for role, activity, shown in [
        (status, generating, generating),
        (side, idle, generating),
        (side, training, training),
        (side, idle, generating),
        (side, training, training),
        (status, stuck, stuck),
        (side, idle, stuck),
    ]:
        role.doing(activity)
        assert status.current == shown
