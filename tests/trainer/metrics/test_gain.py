from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from tests.support.bench import Bench
from trainer.metrics.events import Events
from trainer.metrics.gain import RECENT_STEPS, Gain
from trainer.pool.gradients.tally import OWN

LOCAL = "the key of the owner's worker"
OTHERS = {"reward": 0.5, "filtered": 0.5, "delta_bytes": 1, "skipped": 0}


def groups_by(*keys):
    return [SimpleNamespace(key=key, group=SimpleNamespace(token_count=100)) for key in keys]


@pytest.fixture
def club():
    """The owner would generate 10 tokens a second, and half of all groups have signal."""
    bench = Bench()
    member = bench.member(friend := bench.join())
    member.heartbeat = replace(member.heartbeat, name="attic")
    return Gain(bench.pool, SimpleNamespace(signal_share=0.5), [LOCAL], lambda: 10.0), friend.public


def test_work_counts_by_the_time_that_the_owner_would_have_taken_for_it(club):
    gain, friend = club
    metrics = gain.note(groups_by(LOCAL, friend, friend, friend), {OWN: 300, friend: 100}, 20.0)
    assert metrics == {"seconds_alone": 80 + 20}
    assert [(each.name, each.key, each.share) for each in gain.shares()] == [
        ("attic", friend, pytest.approx((60 + 5) / 100)),
        ("this machine", "", pytest.approx((20 + 15) / 100)),
    ]
    for _ in range(RECENT_STEPS):
        gain.note(groups_by(LOCAL), {OWN: 100}, 5.0)
    assert gain.shares() == []


def test_a_steps_line_has_the_gain_and_the_shares_only_once_others_work(club, tmp_path, capsys):
    gain, friend = club
    events = Events(False, tmp_path / "metrics.jsonl", first_step=0)
    events.shares = gain.shares
    for step, key, seconds in ((1, LOCAL, 900), (2, friend, 10), (3, friend, 30)):
        metrics = gain.note(groups_by(key), {OWN: 100}, 10.0)
        events.step(step, {**OTHERS, **metrics, "seconds": seconds})
    first, _, last = capsys.readouterr().out.splitlines()
    assert first.endswith("900.0 s")
    assert last.endswith("1.5 times as fast as alone; work by this machine 56%, attic 44%")
