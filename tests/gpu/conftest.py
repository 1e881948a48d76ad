"""`make test-gpu`: the paths that a GPU takes. They run on a CPU too, and on a simulated device.

They download nothing. At the end they print one table, of what passed and what was measured.
"""

from collections import Counter, defaultdict

import pytest
import torch
import transformers

from tests.support.devices import DEVICE
from tests.support.models import random_model
from tests.support.simdev import card

collect_ignore = [] if card.KIND else ["simulated"]


def pytest_runtest_setup(item):
    only = item.get_closest_marker("only_on")
    if only and only.args[0] != DEVICE.type:
        pytest.skip(f"it is about {only.args[0]}")


@pytest.fixture(autouse=True)
def _without_hazards():
    card.reset()
    yield
    assert not card.hazards


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """Gives the folder of a small random model of an architecture."""
    made = {}

    def folder(architecture):
        if architecture not in made:
            made[architecture] = tmp_path_factory.mktemp(architecture)
            model = random_model(
                architecture, made[architecture], width=128, initializer_range=0.05
            )
            model.bfloat16().save_pretrained(made[architecture])
        return made[architecture]

    return folder


def pytest_terminal_summary(terminalreporter, config):
    """A test adds a row to the table with `record_property`."""
    if config.option.confcutdir is None:  # These are only a part of the run.
        return
    outcomes = defaultdict(Counter)
    figures = []
    for outcome in ("passed", "failed", "error", "skipped"):
        for report in terminalreporter.stats.get(outcome, ()):
            outcomes[report.nodeid.partition("::")[0]][outcome] += 1
            if getattr(report, "when", None) == "call":
                figures += report.user_properties
    counts = [
        (name, ", ".join(f"{count} {outcome}" for outcome, count in counted.items()))
        for name, counted in sorted(outcomes.items())
    ]
    rows = [*counts, *sorted(figures)]
    name = torch.cuda.get_device_name() if DEVICE.type == "cuda" else DEVICE.type
    terminalreporter.section(
        f"{name}, torch {torch.__version__}, transformers {transformers.__version__}"
    )
    width = max((len(what) for what, _ in rows), default=0)
    for what, value in rows:
        terminalreporter.line(f"{what:<{width}}  {value}")
