"""The trainer's own validator, in a process of its own that is stopped from outside."""

import sys
import urllib.error
import urllib.request
from contextlib import suppress

import psutil
import pytest

from tests.support.runs import EVALUATED, drain
from tests.support.waiting import has_ended, wait_for

IMPATIENT = (
    sys.executable,
    "-c",
    "import runpy, sys; from node.runtime import watchdog; watchdog._STILL_SECONDS = 8; "
    "runpy.run_path(sys.argv.pop(1), run_name='__main__')",
)


def health(url):
    try:
        return (
            urllib.request.build_opener(urllib.request.ProxyHandler({}))
            .open(f"{url}/health")
            .status
        )
    except urllib.error.HTTPError as error:
        return error.code


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_a_hung_child_shows_is_replaced_and_costs_no_worker_anything(commands):
    # A step is as quick as a group here, so with the usual limit one may go stale with no hang.
    config = EVALUATED.replace("training = {", "training = { max_staleness = 16,")
    (commands.folder / "run.toml").write_text(config)
    joining = commands.bootstrap()
    trainer, ready = commands.start(
        "trainer", "trainer", "start", "run.toml", "--max-memory", 8, *joining, before=IMPATIENT
    )
    lines, daemon = drain(trainer), psutil.Process(trainer.pid)
    worker, its = commands.start(
        "worker", "node", "start", "--name", "worker", *joining, before=IMPATIENT
    )

    def count(event):
        return sum(f'"event": "{event}"' in line for line in lines)

    def train(steps):
        goal = count("step") + steps
        wait_for(lambda: count("step") >= goal, 300)

    train(3)
    learner, validator = sorted(daemon.children(), key=lambda each: each.pid)
    commands.json("trainer", "restart", "own-validator", "--home", "trainer")
    wait_for(lambda: has_ended(validator))
    train(8)

    for child in set(daemon.children()) - {learner}:
        with suppress(psutil.NoSuchProcess):
            child.suspend()
    wait_for(lambda: health(ready["monitor"]) == 503)
    wait_for(lambda: health(ready["monitor"]) == 200)
    train(3)

    psutil.Process(worker.pid).children()[0].suspend()
    wait_for(lambda: health(its["monitor"]) == 503)
    wait_for(lambda: health(its["monitor"]) == 200)
    train(3)
    members = {
        each["name"]: each for each in commands.json("trainer", "nodes", "--home", "trainer")
    }
    record = (members["worker"]["rejected"], members["worker"]["trust"])
    assert record == (0, "proven"), commands.log("worker") + commands.log("trainer")

    trainer.terminate()
    assert trainer.wait(60) == 0
    assert "Traceback" not in commands.log("trainer")
