from sim.swarm.display import sparkline


def test_a_sparkline_takes_rewards_of_any_range():
    assert sparkline([0, 0.5, 1]) == "▁▅█"
    assert sparkline([-30, -10, 10]) == "▁▅█"
