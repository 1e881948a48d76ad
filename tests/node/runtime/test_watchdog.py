"""The real limits, against made-up looks of a second each."""

import pytest

from node.runtime.watchdog import Look, Watchdog

HUNG = {
    "stopped": (lambda t: Look(is_stopped=True), 60),
    "stopped while it waits": (lambda t: Look(is_stopped=True, is_patient=True), 60),
    "stopped beside a busy child": (lambda t: Look(cpu=t, moved=t << 20, is_stopped=True), 60),
    "deadlocked, with a thread that polls": (lambda t: Look(cpu=t / 200, moved=80 * t), 60),
    "spinning on many cores": (lambda t: Look(cpu=16 * t, is_awake=True), 900),
    "waiting for a rank that has hung": (lambda t: Look(is_patient=True), 3600),
    "waiting for a disk that has hung": (lambda t: Look(is_awake=True), 3600),
}
SLOW = {
    "ten minutes for each layer": lambda t: Look(t // 600, cpu=64 * t, is_awake=True),
    "a thousandth of a core": lambda t: Look(t // 20_000, cpu=t / 1000, is_awake=True),
    "10 MB at a time at 1 Mbit/s": lambda t: Look(moved=t // 80 * 10**7, is_patient=True),
    "half an hour in each collective": lambda t: Look(t // 1800, is_patient=True),
    "tokenising": lambda t: Look(cpu=t, is_patient=True),
    "saving to a slow disk": lambda t: Look(moved=t // 600 * 10**9, is_awake=True),
}


def ended_after(look_at):
    dog = Watchdog(look_at(0))
    return next((second for second in range(1, 12 * 3600) if dog.hang(look_at(second))), None)


@pytest.mark.parametrize("name", HUNG)
def test_each_kind_of_hang_has_its_limit(name):
    look_at, seconds = HUNG[name]
    assert ended_after(look_at) == seconds


@pytest.mark.parametrize("name", SLOW)
def test_slow_work_may_take_any_time(name):
    assert ended_after(SLOW[name]) is None
