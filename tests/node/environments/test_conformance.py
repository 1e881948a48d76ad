import pytest

from node.environments.conformance import make_trial, pass_trial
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


def trial_of(folder, observation="reply", reward="1", helper="WORD = 'a'"):
    (folder / "helper.py").write_text(helper)
    plugin = allowing(folder, CLASS % (observation, reward), "World").plugins[-1]
    return plugin, make_trial(plugin, [Episode(plugin.label)], [])


def test_global_generators_and_the_order_of_sets_are_repeatable(tmp_path):
    plugin, tried = trial_of(tmp_path, "random.random(), numpy.random.rand(), set('abcdefgh')")
    assert (tried.warnings, len(tried.trial.episodes)) == ([], 8)
    pass_trial(plugin, tried.trial)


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
        trial_of(tmp_path, observation, reward)


def test_one_that_seldom_differs_or_fails_gets_a_warning_and_turns_no_node_away(tmp_path):
    plugin, tried = trial_of(tmp_path, "os.getpid() * (self.seed == 1)", "1 / (self.seed - 2)")
    failed, differed = tried.warnings
    assert "failed in 1 of 32 trials" in failed
    assert "gave two results in 1 of 32 trials" in differed
    pass_trial(plugin, tried.trial)


def test_one_that_always_fails_is_refused_with_its_line(tmp_path):
    with pytest.raises(UserError, match=r"every trial: NameError.*mine.py, line 12, in step"):
        trial_of(tmp_path, "nothing")


def test_a_node_with_another_helper_or_other_data_declines(tmp_path):
    (data := tmp_path / "word").write_text("a")
    helper = f"WORD = open({str(data)!r}).read()"
    plugin, tried = trial_of(tmp_path, "helper.WORD", helper=helper)
    data.write_text("b")
    with pytest.raises(UserError, match=r"World differs: .* was 'You see b.' and 'You see a.'"):
        pass_trial(plugin, tried.trial)
    (tmp_path / "helper.py").write_text("WORD = 'a'")
    with pytest.raises(UserError, match=r"helper.py is not the owner's copy"):
        pass_trial(plugin, tried.trial)
