from typing import get_args

from node.runtime.status import Activity, State, Status, read_status


def test_health_goes_by_the_state_whatever_the_text():
    status, troubled = Status("key", "name"), []
    for state in get_args(State):
        status.doing(Activity(state, "waiting to be slashed"))
        troubled += [state] * (status.trouble() == "waiting to be slashed")
    assert troubled == ["cut-off", "stuck", "slashed"]


def test_a_status_of_the_first_release_opens(tmp_path):
    (tmp_path / "status.json").write_text(
        '{"key": "k", "name": "n", "activity": "x", "version": 1}'
    )
    assert read_status(tmp_path).current == Activity("working", "x")
