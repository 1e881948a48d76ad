"""Today's commands say of each frozen folder what its own release said."""

import hashlib
import json

import pytest

from node.cli.app import app as node
from node.cli.volunteer import Preferences
from node.runtime.home import Home
from tests.support.frozen import digest_of_model, frozen_names, thaw
from tests.support.outputs import says
from trainer.cli.app import app as trainer


def like(found, expected):
    """Without the fields that have been added since."""
    if isinstance(found, dict) and isinstance(expected, dict):
        return {name: like(found[name], expected[name]) for name in expected if name in found}
    if isinstance(found, list) and isinstance(expected, list) and len(found) == len(expected):
        return [*map(like, found, expected)]
    return found


def each_frozen(having="run"):
    return pytest.mark.parametrize("frozen", frozen_names(having), indirect=True)


@pytest.fixture
def frozen(request, tmp_path):
    return thaw(request.param, tmp_path)


@each_frozen("ledger")
def test_the_owners_ledger_verifies_with_the_same_totals(frozen):
    expected = frozen.expected["ledger"]
    assert like(says(trainer, "ledger", "--home", frozen.trainer), expected) == expected


@each_frozen()
def test_the_run_is_listed(frozen):
    facts = frozen.expected
    expected = {"run": facts["run"], "step": facts["step"], "reward": facts["rewards"][-1]}
    expected |= facts.get("listed", {})
    assert like(says(trainer, "runs", "--home", frozen.trainer), [expected]) == [expected]


@each_frozen()
def test_an_export_has_the_same_weights(frozen):
    for name, options in (("exported", ()), ("merged", ("--merged",))):
        if name in frozen.expected:
            out = frozen.folder / name
            (said,) = says(trainer, "export", "--home", frozen.trainer, "--out", out, *options)
            assert said["step"] == frozen.expected["step"]
            assert digest_of_model(out) == frozen.expected[name]


@each_frozen("rollouts")
def test_the_rollouts_read_the_same(frozen):
    expected = frozen.expected["rollouts"]
    rows = says(trainer, "rollouts", "--home", frozen.trainer)
    rows = [{name: row[name] for name in expected["fields"]} for row in rows]
    digest = hashlib.sha256(json.dumps(rows, sort_keys=True).encode()).hexdigest()
    assert (len(rows), digest) == (expected["count"], expected["digest"])


@each_frozen("evidence")
def test_evidence_replays_with_the_same_findings(frozen):
    for name, expected in frozen.expected["evidence"].items():
        *findings, ending = says(node, "verify", frozen.results / "evidence" / name)
        ending["judgements"] = [each["judgement"] for each in findings]
        assert like(ending, expected) == expected


@each_frozen("node")
def test_a_node_keeps_its_key_its_credit_and_its_ledger(frozen):
    expected, stored = frozen.expected["node"], json.loads((frozen.node / "home.json").read_text())

    def facts():
        (status,) = says(node, "status", "--home", frozen.node)
        return {"status": status, "ledger": says(node, "ledger", "--home", frozen.node)}

    assert like(facts(), expected) == expected
    with Home(frozen.node, clock=lambda: 0) as home:
        assert (home.key.public, home.run) == (expected["status"]["key"], frozen.expected["run"])
        assert (home.bootstraps([]), home.peers) == (stored["bootstraps"], stored["peers"])
        # Peers ignore a record unless its number is above those that the release gave out.
        assert home.next_sequence() >= stored["starts"] << 32
    assert like(facts(), expected) == expected


@pytest.mark.parametrize("frozen", ["0f5df01/math"], indirect=True)
def test_a_node_starts_with_the_choices_that_it_had_saved(frozen, commands):
    saved = frozen.expected["node"]["status"]["choices"]
    assert {"name", "follow", "threads", "max_ram", "hours", "max_upload"} < saved.keys()
    _, ready = commands.start("node", "node", "start", "--role", "relay", *commands.bootstrap())
    assert ready["key"] == frozen.expected["node"]["status"]["key"]
    assert like(Preferences.stored_in(frozen.node).given(), saved) == saved
