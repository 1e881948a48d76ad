import pytest

from node.environments.cases import check_env, record_env_suite
from node.errors import UserError
from node.protocol.episodes import Episode
from tests.support.talker import allowing

CLASS = """
import datetime, os, random, numpy, helper
count = 0

class World:
    def reset(self, seed):
        self.seed = seed

    def step(self, reply):
        global count
        count += 1
        return f"You see {%s}."

    def get_reward(self):
        return %s
"""


def record(folder, observation="reply", reward="1", helper="WORD = 'a'"):
    (folder / "helper.py").write_text(helper)
    plugin = allowing(folder, CLASS % (observation, reward), "World").plugins[-1]
    return plugin, record_env_suite(plugin, [Episode(plugin.label)], [])


def test_global_generators_and_the_order_of_sets_are_repeatable(tmp_path):
    plugin, recorded = record(tmp_path, "random.random(), numpy.random.rand(), set('abcdefgh')")
    assert (recorded.warnings, len(recorded.suite.episodes)) == ([], 8)
    check_env(plugin, recorded.suite)


@pytest.mark.parametrize(
    ("observation", "reward", "shown"),
    [
        ("datetime.datetime.now()", "1", r"its answer to '1' was 'You see 20.*' and 'You see 20"),
        ("count", "1", "its answer to '1' was 'You see 1.' and 'You see 2.'"),
        ("reply", "random.Random().random()", "its reward was '0"),
    ],
)
def test_one_that_is_not_repeatable_is_refused_with_its_first_difference(
    tmp_path, observation, reward, shown
):
    with pytest.raises(UserError, match=f"World is not repeatable.*{shown}.*with the seed 0"):
        record(tmp_path, observation, reward)


def test_one_that_seldom_differs_or_fails_gets_a_warning_and_turns_no_node_away(tmp_path):
    plugin, recorded = record(tmp_path, "os.getpid() * (self.seed == 1)", "1 / (self.seed - 2)")
    failed, differed = recorded.warnings
    assert "failed in 1 of 32 cases" in failed
    assert "gave two results in 1 of 32 cases" in differed
    check_env(plugin, recorded.suite)


def test_one_that_always_fails_is_refused_with_its_line(tmp_path):
    with pytest.raises(UserError, match=r"every case: NameError.*mine.py, line 12, in step"):
        record(tmp_path, "nothing")


def test_a_node_with_another_helper_or_other_data_declines(tmp_path):
    (data := tmp_path / "word").write_text("a")
    helper = f"WORD = open({str(data)!r}).read()"
    plugin, recorded = record(tmp_path, "helper.WORD", helper=helper)
    data.write_text("b")
    with pytest.raises(UserError, match=r"World differs: .* was 'You see b.' and 'You see a.'"):
        check_env(plugin, recorded.suite)
    (tmp_path / "helper.py").write_text("WORD = 'a'")
    with pytest.raises(UserError, match=r"helper.py is not the owner's copy"):
        check_env(plugin, recorded.suite)
