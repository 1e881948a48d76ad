import random
from collections import Counter

import pytest

from node.errors import Busy
from node.transfer.schedule import MAX_REQUESTS, Schedule
from node.transfer.seeding import Seeding


def schedule(pieces, offers, speeds=None, seed=0):
    made = Schedule(
        [1000] * pieces,
        (1 << pieces) - 1,
        lambda peer: (speeds or {}).get(peer, 1000),
        random.Random(seed),
    )
    for peer, has in offers.items():
        made.offer(peer, has)
    return made


def test_the_rarest_piece_comes_first_and_ties_are_broken_evenly():
    offers = {"a": 0b1111, "b": 0b0011, "c": 0b0001}
    firsts = Counter(schedule(4, offers, seed=seed).next(0) for seed in range(900))
    assert set(firsts) == {("a", 2), ("a", 3), ("b", 1), ("c", 0)}
    assert 110 < firsts["a", 2] < 190


def test_peers_are_drawn_in_proportion_to_their_speed():
    speeds = {"a": 3000, "b": 1000}
    firsts = Counter(schedule(1, {"a": 1, "b": 1}, speeds, seed).next(0)[0] for seed in range(2000))
    assert 1430 < firsts["a"] < 1570


def test_several_peers_are_asked_at_once_for_different_pieces():
    offers = {str(peer): (1 << 50) - 1 for peer in range(7)}
    made = schedule(50, offers, dict.fromkeys(offers, 1e6))
    asked = list(iter(lambda: made.next(0), None))
    assert len({piece for _, piece in asked}) == len(asked) == MAX_REQUESTS
    assert max(Counter(peer for peer, _ in asked).values()) == 2


@pytest.mark.parametrize(("peers", "each"), [("a", 2), ("abcd", 1)])
def test_over_slow_lines_a_swarm_takes_one_piece_at_a_time_from_a_peer(peers, each):
    made = schedule(50, dict.fromkeys(peers, (1 << 50) - 1))
    asked = Counter(peer for peer, _ in iter(lambda: made.next(0), None))
    assert asked == dict.fromkeys(peers, each)


def test_a_slow_last_piece_is_asked_of_another_peer():
    made = schedule(1, {"slow": 1})
    assert made.next(0) == ("slow", 0)
    made.offer("fast", 1)
    assert made.next(1) is None
    assert made.next(4) == ("fast", 0)
    assert (made.received(0), made.missing) == (["slow", "fast"], 0)


def test_a_failed_piece_goes_to_another_peer_and_a_deferred_one_comes_back():
    made = schedule(1, {"a": 1})
    made.deferred(*made.next(0), now=0)
    assert made.next(0.5) is None
    made.failed(*made.next(2))
    assert made.next(9) is None
    made.offer("b", 1)
    assert made.next(9) == ("b", 0)


def test_an_origin_repeats_a_piece_only_when_that_costs_nothing():
    now = 100
    seeding = Seeding(3, lambda: now)
    seeding.take(0, passes_on=False)
    seeding.take(0, passes_on=True)
    with pytest.raises(Busy):
        seeding.take(0, passes_on=True)
    now += 5
    for piece in (0, 1, 2, 1):
        seeding.take(piece, passes_on=True)


def test_a_slow_origin_leaves_its_last_pieces_to_those_that_took_them_but_not_for_ever():
    now = 100
    seeding = Seeding(2, lambda: now)
    assert [seeding.take(piece, passes_on=True) for piece in (0, 1)] == [True, True]
    now += 3
    seeding.left(0, is_whole=True)
    seeding.left(1, is_whole=False)
    assert seeding.take(1, passes_on=True)
    now += 3
    seeding.left(1, is_whole=True)
    now += 2
    with pytest.raises(Busy):
        seeding.take(1, passes_on=True)
    now += 2
    assert not seeding.take(1, passes_on=True)


def test_in_a_crowd_slow_peers_get_one_request_between_them():
    schedule = Schedule(
        [1] * 64, (1 << 64) - 1, lambda p: 100 if p == "fast" else 1, random.Random(0)
    )
    for peer in ("fast", *"abcdefghijklmno"):
        schedule.offer(peer, (1 << 64) - 1)
    asked = [choice[0] for choice in iter(lambda: schedule.next(0), None)]
    assert (len(asked), asked.count("fast")) == (3, 2)
