import pytest

from node.errors import UserError
from node.runtime.home import Home, is_in_use


def test_a_home_keeps_its_key_private_and_its_memory(tmp_path):
    with Home(tmp_path) as home:
        key, sequence = home.key.public, max(home.next_sequence() for _ in range(9))
        home.bootstraps(["a"])
    assert (tmp_path / "key.json").stat().st_mode & 0o777 == 0o600
    with Home(tmp_path) as home:
        assert (home.key.public, home.bootstraps([])) == (key, ["a"])
        assert home.next_sequence() > sequence


def test_a_home_has_one_daemon_at_a_time(tmp_path):
    with Home(tmp_path):
        assert is_in_use(tmp_path)
        with pytest.raises(UserError, match="in use"):
            Home(tmp_path)
    assert not is_in_use(tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "damaged"),
        (b'{"seed": "AA==", "version": 1}', "damaged"),
        (b'{"version": 2}', "newer"),
    ],
)
def test_an_unreadable_key_is_never_replaced(tmp_path, content, message):
    (tmp_path / "key.json").write_bytes(content)
    with pytest.raises(UserError, match=message):
        Home(tmp_path)
    assert (tmp_path / "key.json").read_bytes() == content
