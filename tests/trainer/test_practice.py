"""A volunteer whose device rounds unlike the owner's, as each of the two sees it."""

import re

import pytest

from tests.support.runs import ENDLESS, drain
from tests.support.unlike import UNLIKE
from tests.support.waiting import wait_for


@pytest.mark.slow
def test_an_unlike_device_leaves_unslashed_and_works_once_the_owner_has_widened(commands):
    def member():
        members = commands.json("trainer", "nodes", "--home", "trainer")
        return next(each for each in members if each["name"] == "laptop")

    def start_worker():
        options = ("--role", "inference", "--name", "laptop", *joining)
        return commands.start("worker", "node", "start", *options, before=UNLIKE)[0]

    config = ENDLESS.replace('source = "tiny"', 'source = "tiny-long"')
    config = config.replace("max_tokens = 1 ", "max_tokens = 40 ")
    (commands.folder / "run.toml").write_text(f'precision = "fp32"\n{config}')
    joining = commands.bootstrap()
    drain(commands.start("trainer", "trainer", "start", "run.toml", *joining)[0])

    assert start_worker().wait() == 2
    told = r"error: this machine has failed its practice \(.*mean mantissa [\d.]+, limit [\d.]+"
    assert re.search(told, commands.log("worker"))
    found = member()
    assert (found["trust"], found["slashed"], found["credit"]) == ("failed practice", None, 0)
    assert re.fullmatch(r"torch \S+ in fp32 on .+", found["setup"])

    (order,) = set(re.findall(r"`intellect-trainer (widen \w+) --home", commands.log("trainer")))
    commands.json("trainer", *order.split(), "--home", "trainer")
    start_worker()
    wait_for(lambda: member()["trained_on"] > 16, 300, pause=1)
    assert member()["slashed"] is None
