from tests.support.bench import Bench


def measured(bench, seconds_a_group, groups=8):
    """A worker that has shown this speed, on groups with no bearing on the open steps."""
    worker = bench.join()
    bench.scheduler._speeds.note(worker.public, 6 * groups, seconds_a_group * groups)
    bench.batches.group_tokens = 6
    bench.member(worker).trust.passed = 1000
    return worker


def test_a_new_key_gets_a_probe_and_more_once_that_is_accepted():
    bench = Bench(groups_per_step=64)
    worker = bench.join()
    (probe,) = bench.ask(worker)
    assert (probe.step, probe.slots) == (0, range(8))
    bench.wait(1)
    bench.fill(worker, probe)
    bench.judge()
    assert bench.ask(worker)[0].slots == range(8, 64)


def test_a_step_is_shared_in_proportion_to_speed():
    bench = Bench(groups_per_step=62, async_level=0)
    fast, slow = measured(bench, 1), measured(bench, 30)
    bench.wait(100)
    assert [len(each.slots) for each in bench.ask(slow, fast)] == [2, 60]


def test_silent_keys_and_keys_that_only_take_slots_cost_a_worker_nothing():
    bench = Bench(groups_per_step=64, async_level=0)
    silent = [bench.join() for _ in range(200)]
    bench.ask(*silent[:100])
    assert len(bench.ask(measured(bench, 1))[0].slots) == 64


def test_a_crowd_of_newcomers_is_let_in_a_few_steps_worth_at_a_time_and_in_turn():
    bench = Bench()
    crowd = [bench.join() for _ in range(12)]
    bench.wait(1)
    assert [bool(each) for each in bench.ask(*crowd)] == [True] * 6 + [False] * 6
    bench.train(bench.join())
    bench.wait(0.5)
    bench.train(bench.join())
    bench.wait(1)
    assert [bool(each) for each in bench.ask(*crowd)] == [False] * 6 + [True] * 6


def test_what_a_worker_is_late_with_goes_to_another():
    bench = Bench(groups_per_step=8, async_level=0)
    late, other = measured(bench, 1), measured(bench, 1)
    assert len(bench.ask(late)[0].slots) == 8
    bench.steps.is_awaited = True
    bench.wait(2)
    assert bench.ask(other) == [None]
    bench.wait(10)
    assert len(bench.ask(other)[0].slots) == 4


def test_a_key_that_keeps_giving_its_slots_up_loses_its_share():
    bench = Bench(groups_per_step=64, async_level=0)
    hoarder, sizes = measured(bench, 1), []
    for _ in range(20):
        sizes.append(len(bench.ask(hoarder)[0].slots))
        bench.wait(20)
    assert (sizes[0], sizes[-1]) == (64, 8)


def test_slow_verdicts_hold_a_new_key_back_before_it_generates():
    bench = Bench(groups_per_step=64)
    worker = bench.join()
    for _ in range(2):
        assert bench.fill(worker, bench.ask(worker)[0]) == "pending"
    assert bench.ask(worker) == [None]
    assert "await a verdict" in bench.scheduler.why_none(worker.public)
    bench.judge()
    assert bench.ask(worker)[0]


def test_slow_verdicts_do_not_idle_a_worker_that_has_earned_trust():
    bench = Bench(groups_per_step=64)
    worker = measured(bench, 1)
    for _ in range(100):
        assert bench.fill(worker, bench.ask(worker, at_once=1)[0]) == "pending"


def test_a_worker_whose_every_group_would_be_stale_is_told_so():
    bench = Bench(groups_per_step=8)
    slow, fast = measured(bench, 1000), measured(bench, 1)
    bench.wait(10)
    assert [bool(each) for each in bench.ask(slow, fast)] == [False, True]
    assert "a group takes it 1000 s" in bench.scheduler.why_none(slow.public)


def test_nothing_is_handed_out_while_the_run_is_paused():
    bench = Bench()
    bench.commands.is_paused = True
    assert (bench.ask(bench.join()), bench.open()) == ([None], {})


def test_a_lone_worker_is_never_asked_for_what_it_has_in_hand():
    bench = Bench(groups_per_step=8, async_level=0)
    worker = bench.join()
    (probe,) = bench.ask(worker)
    bench.scheduler._speeds.note(worker.public, 6, 1)
    bench.batches.group_tokens = 6
    (rest,) = bench.ask(worker, made={0: probe.slots.stop})
    assert rest.slots.stop == 8
    bench.fill(worker, probe)
    bench.judge()
    bench.wait(1000)
    assert bench.ask(worker, made={0: 8}) == [None]
