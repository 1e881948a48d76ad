import pytest

from node.errors import UserError
from trainer.config import load_config
from trainer.template import render_config

GOOD = 'model = "tiny"\nsteps = 1\n[tasks]\nsource = "tiny"\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            GOOD + "[training]\nlearning_rat = 1",
            "'training.learning_rat'; did you mean 'learning_r",
        ),
        ("colour = 1\n" + GOOD, "unknown key 'colour'; known: name, model"),
        (GOOD.replace('model = "tiny"\n', ""), "missing the key `model`"),
        (GOOD + "[sampling]\ngroup_size = 1", "sampling.group_size: Expected `int` >= 2"),
        (GOOD + "[training]\nlearning_rate = nan", "training.learning_rate: Expected"),
        (GOOD + "[training]\ndelta = 1.1", "delta must be above 1 . training.epsilon"),
        (GOOD + "[training]\nmax_staleness = 1", "max_staleness must be at least"),
        (GOOD + "[training]\noptimizer_steps = 7", "must divide"),
        (GOOD + "[pool]\nown_validator = false", "needs a key in pool.validators"),
        (GOOD + "steps = = 2", r"not valid TOML.*line 5"),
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
