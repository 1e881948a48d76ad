import csv
import json

import pytest

from node.cli.ledger import ledger_command
from node.protocol.envelope import Key
from node.protocol.ledger import Event, LedgerEntry
from node.protocol.run import Run

KEY = "a" * 64
SLASH = Event("slashed", KEY, note="first")
PARDON = Event("returned", KEY, pardoned=True)


@pytest.fixture
def printed(tmp_path, capsys):
    def lines(events, **options):
        owner = Key()
        run = owner.sign(Run("test", KEY, None))
        entry = owner.sign(LedgerEntry(0, run.digest, 0, tuple(events)), run.digest)
        framed = (len(each.raw).to_bytes(4) + each.raw for each in (run, entry))
        (tmp_path / "a.ledger").write_bytes(b"".join(framed))
        ledger_command("node")(tmp_path / "a.ledger", **options)
        return capsys.readouterr().out.splitlines()

    return lines


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_NONE])
def test_no_name_is_a_formula_at_any_separator(printed, separator, quoting):
    leads = ["", " ", "a;", "a,", "a\t", "a|", "a; ", 'a;"', '";', "a\n", "a\r", "=;"]
    names = [f"{lead}{sign}1+1" for lead in leads for sign in "=+-@\uff1d"]
    lines = printed([Event("admitted", KEY, note=name) for name in names], as_csv=True)
    cells = [
        cell for row in csv.reader(lines, delimiter=separator, quoting=quoting) for cell in row
    ]
    assert [cell for cell in cells if cell.lstrip(' "').startswith((*"=+-@\uff1d",))] == []


def test_ordinary_names_and_the_columns_stay_as_they_are(printed):
    names = ["gpu-1", "ann@home", "Ann - laptop", "a;b", 'a, "b"', ""]
    lines = printed([Event("admitted", KEY, note=name) for name in names], as_csv=True)
    assert lines[0] == "entry,step,kind,key,accepted,rejected,credit,note,evidence,pardoned"
    assert [row["note"] for row in csv.DictReader(lines)] == names


@pytest.mark.parametrize(
    ("events", "slashed"),
    [
        ([SLASH, PARDON], None),
        ([SLASH, Event("returned", KEY)], "first"),
        ([SLASH, PARDON, Event("slashed", KEY, note="again")], "again"),
    ],
)
def test_a_pardon_undoes_the_slash_before_it(printed, events, slashed):
    assert [json.loads(line)["slashed"] for line in printed(events, as_json=True)] == [slashed]
