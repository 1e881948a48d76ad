import gzip
import itertools
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from node.errors import UserError
from node.rewards.capabilities import Capabilities
from tests.support.damage import DEEP
from tests.support.data import outside
from trainer.config import SourceConfig
from trainer.tasks.problem import ChatMessage
from trainer.tasks.sources import load_problems

EXPECTED = [('Café, or\n"tea"?', "0.10"), ("b", "2")]
ROWS = [{"question": question, "answer": answer} for question, answer in EXPECTED]
CSV = 'question,answer\n"Café, or\n""tea""?",0.10\nb,2\n'


def problems(path, **options):
    return list(
        load_problems(SourceConfig(source=str(path), **options), 0, Capabilities()).problems
    )


def pairs(path, **options):
    return [(each.question, each.answer) for each in problems(path, **options)]


@pytest.fixture
def read(tmp_path):
    def from_text(data, name="a.jsonl", **options):
        data = json.dumps(data) if isinstance(data, dict) else data
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return problems(tmp_path / name, **options)

    return from_text


@pytest.mark.parametrize(
    ("name", "count", "first"),
    [
        ("gsm8k-train.jsonl", 1000, "72"),
        ("gsm8k-solutions.jsonl", 300, "18"),
        ("math500.json", 150, r"\left( 3, \frac{\pi}{2} \right)"),
        ("humaneval.jsonl.gz", 60, '{"version":1,"form":"asserts"'),
    ],
)
def test_data_sets_are_read_as_published(name, count, first):
    found = problems(outside(name))
    assert (len(found), found[0].answer[: len(first)]) == (count, first)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gzip"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", CSV),
        (
            "a.csv",
            "Problems, June\n\n" + CSV.replace("question,answer", " Question , ANSWER ,") + ",\n",
        ),
        ("a.csv", 'sep=;\nQuestion;Answer\n"Café, or\n""tea""?";0.10\n;\nb;2'),
        ("a.tsv", 'problem\tfinal answer\n"Café, or\n""tea""?"\t0.10\nb\t2\n'),
        (
            "a.jsonl",
            '\n{"Question": "Café, or\\n\\"tea\\"?", "Answer": 0.10}\n'
            '\n{"prompt": "b", "answer": 2}',
        ),
        ("a.json", "\n".join(map(json.dumps, ROWS))),
        ("a.json", json.dumps(ROWS)),
        ("a.jsonl", json.dumps({"name": "x", "data": ROWS}, indent=2)),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_tasks(tmp_path, name, text, encoding):
    text = text.replace("\n", "\r\n")
    data = gzip.compress(text.encode()) if encoding == "gzip" else text.encode(encoding)
    (tmp_path / name).write_bytes(data)
    assert pairs(tmp_path / name) == EXPECTED


def test_parquet_and_data_set_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # Else the library reports each load to its makers.
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    import datasets

    (tmp_path / "hub").mkdir()
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "hub" / "test.parquet")
    datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)).save_to_disk(tmp_path / "saved")
    assert pairs(tmp_path / "hub" / "test.parquet") == EXPECTED
    assert pairs(tmp_path / "hub", split="test") == pairs(tmp_path / "saved") == EXPECTED
    with pytest.raises(UserError, match="cannot load split 'train'"):
        pairs(tmp_path / "hub")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", b"{", "line 2: not JSON"),
        ("a.jsonl", b"[]", "line 2: expected a JSON object"),
        ("a.jsonl", b'{"question": "a"}', "line 2: no 'answer'"),
        (
            "a.jsonl",
            b'{"question": "a", "answer": null, "solution": "1"}',
            "line 2: 'answer' is empty",
        ),
        (
            "a.jsonl",
            b'{"question": "a", "answer": NaN}',
            "line 2: 'answer' must be text or a number",
        ),
        ("a.jsonl", b'{"question": "a", "answer": 1, "answer": 2}', "line 2: .*same key twice"),
        ("a.jsonl", b'{"question": "caf\xe9", "answer": 1}', "line 2: not UTF-8"),
        (
            "a.jsonl",
            b'{"prompt": "a", "task_type": "x", "verification_info": "{}"}',
            "line 2: task_type",
        ),
        ("a.csv", b"1,000 apples?,5", "line 2: more cells than columns"),
        ("a.csv", b'"a,1\nb,2', "line 2: .*check its quotes"),
        ("a.csv", b"Why?", "line 2: no 'answer'"),
        ("a.csv", b"question,answer", "line 2: the header is repeated"),
    ],
)
def test_a_bad_row_names_its_line(read, name, text, message):
    first = b"question,answer\n" if name == "a.csv" else b'{"question": "a", "answer": "1"}\n'
    with pytest.raises(UserError, match=message):
        read(first + text, name)


def test_a_decimal_comma_is_not_guessed(read):
    with pytest.raises(UserError, match="line 2: is the comma in 1,234 a decimal point"):
        read("question;answer\na;1,234", "a.csv")
    with pytest.raises(UserError, match="is the comma in 1200,5 a decimal point"):
        read("question;answer\na;1 200,5", "a.csv")


def test_the_config_can_name_the_columns(read):
    (found,) = read("Frage;Wert\na;1", "a.csv", prompt_column="frage", answer_column="Wert")
    assert (found.question, found.answer) == ("a", "1")


def test_chat_messages_keep_their_earlier_turns(read):
    turns = [{"role": "system", "content": "s"}, {"role": "user", "content": "q"}]
    (found,) = read({"prompt": turns, "reward_model": {"ground_truth": 1e-7}})
    assert (found.history, found.question, found.answer) == (
        (ChatMessage("system", "s"),),
        "q",
        "0.0000001",
    )


@pytest.mark.parametrize("dump", [json.dumps, repr, dict])
@pytest.mark.parametrize(("truth", "answer"), [(r"\boxed{5}", "5"), (5, "5"), (["5", 6], "5\x1f6")])
def test_intellect_math_in_both_dialects(read, dump, truth, answer):
    info = dump({"ground_truth": truth})
    (found,) = read({"prompt": "q", "task_type": "verifiable_math", "verification_info": info})
    assert (found.grader, found.answer) == ("math", answer)


@pytest.mark.parametrize(
    ("kind", "info"),
    [
        (
            "prime_rl_code",
            json.dumps(
                {"test_cases": json.dumps({"inputs": [[1, "a"]], "outputs": [2], "fn_name": "f"})}
            ),
        ),
        (
            "prime_rl_code",
            json.dumps(
                {"test_cases": json.dumps({"inputs": ['1\n"a"'], "outputs": ["2"], "fn_name": "f"})}
            ),
        ),
        (
            "verifiable_code",
            repr(
                {
                    "test_cases": [
                        {"type": "function_call", "fn_name": "f", "input": [1, "a"], "output": 2}
                    ]
                }
            ),
        ),
    ],
)
def test_intellect_code_in_both_dialects(read, kind, info):
    (found,) = read({"prompt": "q", "task_type": kind, "verification_info": info})
    tests = json.loads(found.answer)
    assert (tests["form"], tests["inputs"], tests["outputs"]) == ("calls", ['[1, "a"]'], ["2"])


_KEYS = st.sampled_from(
    [
        "prompt",
        "answer",
        "verification_info",
        "test_cases",
        "inputs",
        "outputs",
        "role",
        "test_list",
    ]
)
_VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_KEYS, inner, max_size=3),
)


@given(row=st.dictionaries(_KEYS, _VALUES))
def test_any_row_is_a_task_or_a_message(tmp_path_factory, row):
    (path := tmp_path_factory.mktemp("row") / "a.json").write_text(
        json.dumps([{"prompt": "q"} | row])
    )
    try:
        assert len(problems(path)) == 1
    except UserError as error:
        assert "row 1: " in str(error)  # noqa: PT017 (either outcome is right)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("1.9E+01", "19"),
        ("5e-01", "0.5"),
        ("1\xa0234.5", "1234.5"),
        ("\uff11\uff19", "19"),
        ("2e-1", "2e-1"),
        ("007", "007"),
    ],
)
def test_a_number_as_a_spreadsheet_writes_it_is_understood(read, typed, meant):
    assert read(f"question,answer\nq,{typed}", "a.csv")[0].answer == meant


ROW = '{"question": "a", "answer": "1"}\n'


@pytest.mark.parametrize(
    ("start", "blank", "message"),
    [
        (ROW * 2, "\n", "line 3: no task follows"),
        (ROW * 2, " " * 4095 + "\n", "line 3: no task follows"),
        ("question,answer\na,1\n", ",\n", "line 3: no task follows"),
        ('question,answer\na,1\n"', "\n", "line 3: no task follows"),
        (ROW, "\n", "16 MiB of blanks"),
        ("[", "\n", "16 MiB of blanks"),
        ("", "\n", "holds no tasks"),
    ],
    ids=["jsonl", "spaces", "csv", "quoted", "one row", "document", "nothing"],
)
def test_a_gzip_of_endless_blanks_is_refused(read, monkeypatch, start, blank, message):
    monkeypatch.setattr("trainer.tasks.rows.MAX_GAP_LINES", 10_000)
    monkeypatch.setattr("trainer.tasks.rows.MAX_GAP_SIZE", 1 << 20)
    blanks = gzip.compress(blank.encode() * ((1 << 20) // len(blank)))
    with pytest.raises(UserError, match=rf"a\.gz.*{message}"):
        read(gzip.compress(start.encode()) + blanks * 4096, "a.gz")


def test_a_whole_sheet_of_empty_rows_is_no_obstacle(read):
    found = read("question,answer\na,1\n" + ",\n" * (1 << 20) + "b,2", "a.csv")
    assert [each.answer for each in found] == ["1", "2"]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (f'"answer": {DEEP}', "nested more than 100"),
        (f'"answer": {"[" * 600}1{"]" * 600}', "nested more than 100"),
        (f'"verification_info": "{DEEP}"', "nested more than 100"),
        (f""""verification_info": "{{'ground_truth': {"[" * 150}1{"]" * 150}}}" """, "nested more"),
        (f'"test_list": ["{"-" * 100_000}1"]', "nested too deeply"),
        ('"test_list": 5', "test_list must hold a list"),
        ('"test_list": ["assert 1"], "test_imports": 5', "test_imports must hold a list"),
        (
            '"verification_info": {"test_cases": '
            f'{{"fn_name": "f", "inputs": ["{DEEP}"], "outputs": [1]}}}}',
            "nested more than 100",
        ),
        ('"answer": 1e-99999999', "exponent beyond"),
        (f'"answer": 1e-{"9" * 30}', "exponent beyond"),
    ],
    ids=itertools.count(),
)
def test_a_deep_or_huge_cell_names_its_line(read, cells, message):
    with pytest.raises(UserError, match=rf"a\.jsonl, line 2: .*{message}"):
        read(f'{ROW}{{"question": "a", {cells}}}')


def test_a_huge_first_line_is_no_header(read):
    with pytest.raises(UserError, match=r"a\.csv: no header"):
        read("a" * (17 << 20), "a.csv")


def test_a_long_answer_is_searched_only_in_its_last_line(read):
    assert read({"question": "a", "answer": "#" * 1_000_000 + "\n#### 4"})[0].answer == "4"
