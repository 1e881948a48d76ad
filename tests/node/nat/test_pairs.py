from types import SimpleNamespace

import pytest

from node.nat.pairs import BUSY_SECONDS, UNPUNCHABLE_SECONDS, LinkTable, PunchBackoff
from node.protocol.envelope import Key, verify
from node.protocol.hole_punch import PunchRequest
from tests.support.waiting import refused

RUN = "0" * 64


def test_the_pause_after_a_failed_punch_is_long_and_doubles():
    now = 0
    backoff = PunchBackoff(lambda: now)
    for seconds in (600, 1200, 2400):
        backoff.failed("peer", 1, UNPUNCHABLE_SECONDS)
        now += seconds - 1
        assert backoff.holds("peer", 1)
        assert not backoff.holds("peer", 2)
        now += 2
        assert not backoff.holds("peer", 1)


def test_a_pair_that_has_had_a_link_gets_one_quick_retry():
    now = 0
    backoff = PunchBackoff(lambda: now)
    backoff.worked("peer")
    for is_held in (False, True):
        backoff.failed("peer", 1, UNPUNCHABLE_SECONDS)
        now += BUSY_SECONDS + 1
        assert backoff.holds("peer", 1) == is_held


def test_useless_links_give_way_one_a_minute():
    now, closed = 0, []
    places = LinkTable(2, lambda: now)
    for key, carried in {"idle": 1, "busy": 900, "new": 0}.items():
        assert places.has_room()
        places.put(key, SimpleNamespace(carried=carried, close=lambda key=key: closed.append(key)))
    assert (closed, list(places.links), places.has_room()) == (["idle"], ["busy", "new"], False)
    now += 60
    assert places.has_room()


@pytest.mark.parametrize(
    "ip", ["localhost", "::ffff:10.0.0.1", "::ffff:a00:1", "1.2.3", "010.0.0.1"]
)
def test_a_punch_request_names_nothing_but_a_plain_address(ip):
    request = PunchRequest(RUN, RUN, {"ip": ip, "port": 1}, RUN)
    with refused("malformed"):
        verify(Key().sign(request).raw, PunchRequest)
