import re
from pathlib import Path

import msgspec
import pytest

from node.errors import UserError
from trainer.cli.template import render_config
from trainer.config import Config
from trainer.config_loading import load_config
from trainer.neighbours import NEIGHBOURS_KEYS
from trainer.toml_tables import ConfigTable

ROOT = Path(__file__).parents[2]
GOOD = 'model = "tiny"\nsteps = 1\n[tasks]\nsource = "tiny"\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            GOOD + "[training]\nlearning_rat = 1",
            "'training.learning_rat'; did you mean 'learning_r",
        ),
        ("hue = 1\n" + GOOD, "unknown key 'hue'; known: name, model"),
        (GOOD.replace('model = "tiny"\n', ""), "missing the key `model`"),
        (GOOD + "[sampling]\ngroup_size = 1", "sampling.group_size: Expected `int` >= 2"),
        (GOOD + "[training]\nlearning_rate = nan", "training.learning_rate: Expected"),
        (GOOD + "[training]\ndelta = 1.1", "delta must be above 1 . training.epsilon"),
        (GOOD + "[training]\nmax_staleness = 1", "max_staleness must be at least"),
        (GOOD + "[training]\noptimizer_steps = 7", "must divide"),
        (GOOD + "[pool]\nown_validator = false", "needs a key in pool.validators"),
        (GOOD + "[[tasks.mix]]\nsource = 'a'", "either tasks.source, or a source in each"),
        (GOOD + "[length]\nsentence = 'Think.'", "length.sentence must hold"),
        (GOOD + "[verification.thresholds]\nnose = 1", "'verification.thresholds.nose'"),
        (GOOD + "[training]\nbeta = 0.1", "'training.beta'; TRL's key is training.kl_coefficient"),
        ("num_generations = 8\n" + GOOD, "TRL's key is sampling.group_size here"),
        (GOOD + "[actor_rollout_ref.rollout]\nn = 8", "rollout.n'; verl's key is sampling.group_s"),
        ("learning_rate = 1\n" + GOOD, r"'learning_rate'; it belongs under \[training\]"),
        (GOOD + "epochs = 1", "'tasks.epochs'; it belongs at the top"),
        (GOOD + "[trainin]\nbeta = 0.1", "did you mean 'training'"),
        (GOOD.replace("steps = 1", ""), "give steps or epochs"),
        (GOOD + "[training]\nmin_learning_rate = 1e-8", "needs a schedule that falls"),
        (GOOD + "order = 'given'\n[training]\nno_signal_weight = 0.1", 'tasks.order = "random"'),
        (GOOD + "[sampling]\nstop = ['']", r"sampling.stop\[0\]"),
        (GOOD + "[lora]\nadapter = 'absent'", "must be a folder with adapter_model"),
        ("chat_template = 'absent.jinja'\n" + GOOD, "absent.jinja"),
        (GOOD + "steps = = 2", r"not valid TOML.*line 5"),
        (GOOD + "split =\xa0'test'", "line 5.*no-break spaces"),
    ],
)
def test_a_bad_config_names_the_key(tmp_path, text, message):
    (tmp_path / "run.toml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_config(tmp_path / "run.toml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("source", ["lookup", "tiny", 'my "täsks".jsonl'])
def test_what_init_writes_loads_however_an_editor_saves_it(tmp_path, source, encoding):
    (tmp_path / "run.toml").write_text(render_config("a", None, source), encoding, newline="\r\n")
    assert load_config(tmp_path / "run.toml").tasks.source == source


def test_paths_start_from_the_configs_folder(tmp_path):
    (tmp_path / "tasks.jsonl").touch()
    (tmp_path / "run.toml").write_text(GOOD.replace('source = "tiny"', 'source = "tasks.jsonl"'))
    assert load_config(tmp_path / "run.toml").tasks.source == str(tmp_path / "tasks.jsonl")


@pytest.mark.parametrize("name", ["target-short", "target-long", "one-gpu", "laptop"])
def test_the_examples_load_and_the_papers_have_its_values(name):
    config = load_config(ROOT / "examples" / f"{name}.toml")
    assert config.name == name
    assert max(config.length.targets, default=0) <= config.sampling.max_tokens
    if name.startswith("target"):
        rules = config.training
        assert (rules.clip_low, rules.ratio_cap, rules.max_grad_norm) == (0.2, 4, 0.1)
        assert (rules.kl_coefficient, rules.entropy_coefficient) == (0.001, 1e-4)
        assert (rules.learning_rate, rules.warmup_steps, rules.async_level) == (3e-7, 25, 2)
        assert rules.groups_per_step * config.sampling.group_size / rules.updates == 512
        assert config.length.targets[-1] == (4000 if name == "target-short" else 10000)


def test_the_manual_has_every_key():
    def keys(shape, prefix=""):
        for field in msgspec.structs.fields(shape):
            if isinstance(field.type, type) and issubclass(field.type, ConfigTable):
                yield from keys(field.type, f"{field.name}.")
            else:
                yield prefix + field.name

    manual = (ROOT / "docs" / "reference.md").read_text()
    assert [key for key in keys(Config) if f"`{key}`" not in manual] == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = " + "[" * 5000, "nested more than 100"),
        ("x = " + "{a=" * 200 + "1" + "}" * 200, "nested more than 100"),
        ("a." * 5000 + "a = 1", "more than 16 dotted parts"),
        ("[[" + "'a' . \"b\"." * 5000 + "a]]", "more than 16 dotted parts"),
        ("x = {b = 1, " + "a." * 5000 + "a = 1}", "more than 16 dotted parts"),
        ("x = " + "9" * 5000, "not valid TOML"),
        ("#" * (5 << 20), "over the limit of 4 MiB"),
    ],
    ids=["arrays", "tables", "key", "heading", "inline key", "number", "huge"],
)
def test_a_deep_or_huge_config_is_refused(tmp_path, text, message):
    (tmp_path / "run.toml").write_text(GOOD + text)
    with pytest.raises(UserError, match=rf"run\.toml.*{message}"):
        load_config(tmp_path / "run.toml")


def test_the_limits_leave_room_for_a_full_pool_and_dotted_comments(tmp_path):
    keys = [f"{number:064x}" for number in range(20_000)]
    (tmp_path / "run.toml").write_text(f"{GOOD}# {'a.' * 99}\n[pool]\ninvited = {keys}")
    assert list(load_config(tmp_path / "run.toml").pool.invited) == keys


def test_every_hint_names_a_key_that_exists():
    tables = {each.name: each.type for each in msgspec.inspect.type_info(Config).fields}
    for hint in NEIGHBOURS_KEYS.values():
        table, _, key = re.search(r" is (\S+?),? ", hint)[1].partition(".")
        assert table in (*tables, "the"), hint
        if key:
            kind = getattr(tables[table], "types", [tables[table]])[0]
            assert key in {each.name for each in kind.fields}, hint


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_chat_template_is_the_same_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "mine.jinja").write_text("é:\n{{ messages }}", encoding, newline="\r\n")
    (tmp_path / "run.toml").write_text("chat_template = 'mine.jinja'\n" + GOOD)
    assert load_config(tmp_path / "run.toml").chat_template == "é:\n{{ messages }}"


def test_an_empty_template_is_not_taken_for_none(tmp_path):
    (tmp_path / "mine.jinja").touch()
    (tmp_path / "run.toml").write_text("chat_template = 'mine.jinja'\n" + GOOD)
    with pytest.raises(UserError, match=r"mine\.jinja is empty"):
        load_config(tmp_path / "run.toml")
