import json
import shutil
import time

import msgspec
import pytest

from node.errors import UserError
from node.protocol.fields import Count
from node.runtime.home import MAX_REMEMBERED, Home, is_in_use, remembered_bootstraps
from tests.support.damage import DAMAGE

YEAR = 365 * 86400 * 10**9


def test_a_home_keeps_its_key_private_and_its_memory(tmp_path):
    with Home(tmp_path) as home:
        key = home.key.public
        sequence = max(home.next_sequence() for _ in range(9))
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
        (DAMAGE["deep"], "nested too deeply"),
        (DAMAGE["huge"], "over 1 MiB"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_an_unreadable_key_is_never_replaced(tmp_path, content, message):
    (tmp_path / "key.json").write_bytes(content)
    with pytest.raises(UserError, match=message):
        Home(tmp_path)
    assert (tmp_path / "key.json").read_bytes() == content


def sign_some(path, clock=time.time_ns, count=3):
    with Home(path, clock) as home:
        return [home.next_sequence() for _ in range(count)]


@pytest.mark.parametrize("name", ["home.json", "sequence.json"])
@pytest.mark.parametrize("damage", [*DAMAGE, "too high"])
def test_a_damaged_memory_is_set_aside_and_sequences_still_rise(tmp_path, name, damage):
    before = sign_some(tmp_path)
    too_high = json.dumps({"reserved": 1 << 62, "version": 1 + (name == "home.json")}).encode()
    content = DAMAGE.get(damage, too_high)
    (tmp_path / name).write_bytes(content)
    assert remembered_bootstraps(tmp_path) == []
    assert sign_some(tmp_path, clock=lambda: 0)[0] > before[-1]
    assert (tmp_path / f"{name}.damaged").read_bytes() == content


@pytest.mark.parametrize("name", ["home.json", "sequence.json"])
def test_a_memory_from_a_newer_release_is_left_alone(tmp_path, name):
    (tmp_path / name).write_text('{"version": 3, "reserved": "many"}')
    with pytest.raises(UserError, match="newer release"):
        Home(tmp_path)
    assert (tmp_path / name).read_text() == '{"version": 3, "reserved": "many"}'


@pytest.mark.parametrize("restored", ["key.json", "*"])
def test_sequences_rise_after_an_old_backup_is_restored(tmp_path, restored):
    home = tmp_path / "home"
    sign_some(home)
    backup = tmp_path / "backup"
    backup.mkdir()
    for path in home.glob(restored):
        shutil.copy(path, backup)
    latest = [sign_some(home) for _ in range(5)][-1]
    with Home(backup, lambda: time.time_ns() + 10**9) as opened:
        assert opened.next_sequence() > latest[-1]


def test_sequences_rise_whatever_the_clock_does(tmp_path, monkeypatch):
    monkeypatch.setattr("node.runtime.sequences._BLOCK", 2)
    years = [56, 0, -5, 100, 56, 10**6, 56]
    given = [each for year in years for each in sign_some(tmp_path, lambda y=year: y * YEAR, 5)]
    assert msgspec.convert(given, list[Count]) == sorted(set(given))


def test_an_absurd_clock_leaves_no_trace(tmp_path):
    assert sign_some(tmp_path, lambda: 300 * YEAR)[-1] < time.time_ns()


def test_sequences_go_on_from_a_count_of_starts(tmp_path):
    (tmp_path / "home.json").write_text('{"starts": 7, "bootstraps": ["a"], "version": 1}')
    assert sign_some(tmp_path, lambda: 0)[0] > 8 << 32
    assert remembered_bootstraps(tmp_path) == ["a"]


def test_a_home_that_keeps_apart_neither_uses_nor_forgets_its_network(tmp_path):
    with Home(tmp_path) as home:
        home.remember_peers(["/1/p2p/a"])
        home.remember_port(4600)
        home.keep_apart()
        assert (home.peers, home.port) == ([], 0)
        home.remember_peers(["/1/p2p/b"])
        home.remember_port(1)
    with Home(tmp_path) as home:
        assert (home.peers, home.port) == (["/1/p2p/a"], 4600)


def test_remembered_peers_are_merged_newest_first_and_bounded(tmp_path):
    with Home(tmp_path) as home:
        home.remember_peers(["/1/p2p/a", "/1/p2p/b"])
        home.remember_peers(["/1/p2p/c"])
        home.remember_peers(["/2/p2p/b"])
    with Home(tmp_path) as home:
        assert home.peers == ["/2/p2p/b", "/1/p2p/c", "/1/p2p/a"]
        many = [f"/1/p2p/{n}" for n in range(MAX_REMEMBERED - 1)]
        home.remember_peers(many)
        assert home.peers == [*many, "/2/p2p/b"]


def test_peers_are_forgotten_only_when_every_bootstrap_is_new(tmp_path):
    with Home(tmp_path) as home:
        home.bootstraps(["/1/p2p/a"])
        home.remember_peers(["/1/p2p/peer"])
        home.bootstraps(["/1/p2p/b", "/2/p2p/a"])
        assert home.peers == ["/1/p2p/peer"]
        home.bootstraps(["/1/p2p/c"])
        assert home.peers == []
