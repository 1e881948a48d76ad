import math

from hypothesis import given, settings
from hypothesis import strategies as st

from trainer.pool.gradients.division import Pace, divide

paces = st.builds(Pace, st.floats(1, 1e4), st.floats(0, 100))


def ending(costs, own, friends, stretches):
    theirs = {key: sum(costs[n] for n in each) for key, each in stretches.items()}
    seconds = [friends[key].seconds_for(tokens) for key, tokens in theirs.items()]
    return max([own.seconds_for(sum(costs) - sum(theirs.values())), *seconds])


@settings(max_examples=200, derandomize=True)
@given(
    costs=st.lists(st.integers(1, 32_000), min_size=1, max_size=64),
    own=paces,
    friends=st.dictionaries(st.text("abc", max_size=2), paces, max_size=6),
    largest=st.integers(1, 1 << 22),
)
def test_no_sample_is_given_twice_and_no_division_is_slower_than_alone(
    costs, own, friends, largest
):
    stretches = divide(costs, own, friends, 0.0, largest)
    given_out = [place for each in stretches.values() for place in each]
    assert given_out == [*range(len(given_out))]
    assert all(sum(costs[n] for n in each) <= largest for each in stretches.values())
    assert ending(costs, own, friends, stretches) <= own.seconds_for(sum(costs))


def test_shares_go_by_speed_and_a_slow_line_takes_from_one():
    friends = {"fast": Pace(200), "far": Pace(100, delay=50), "slow": Pace(0.1)}
    stretches = divide([100] * 350, Pace(100), friends, 0.0, math.inf)
    assert {key: len(each) for key, each in stretches.items()} == {"fast": 200, "far": 50}


def test_nobody_is_given_work_that_would_not_end_the_update_sooner():
    assert divide([100] * 10, Pace(100), {"idle": Pace(100)}, 10.0, math.inf) == {}
