import json
import shutil

import numpy
import pytest
from msgspec.structs import replace

from node.errors import UserError
from node.rewards.capabilities import capabilities_from
from node.rewards.cases import check_reward, record_reward_suite

FILES = {
    "reward.py": """
import importlib, pathlib, sys
import numpy, helper
sys.path.append(str(pathlib.Path(__file__).parent / "lib"))
importlib.import_module("hidden")
def mine(completions, answer, **_):
    if not completions:
        from tools.deep import rare
    bonus = float(pathlib.Path(__file__).with_name("bonus.txt").read_text())
    return [helper.same(c, a) + bonus for c, a in zip(completions, answer)]
""",
    "helper.py": "def same(a, b):\n    return a == b\n",
    "lib/hidden.py": "",
    "tools/deep/__init__.py": "",
    "tools/deep/rare.py": "from . import rarer",
    "tools/deep/rarer.py": "",
    "unused.py": "",
    "bonus.txt": "0.5",
}
ROWS = [json.dumps({"prompt": "q", "answer": "7"})]


def plugin_in(folder):
    return capabilities_from(False, [f"{folder}/reward.py:mine"]).plugin("mine")


@pytest.fixture(scope="module")
def owners(tmp_path_factory):
    folder = tmp_path_factory.mktemp("owner")
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder, *record_reward_suite(plugin_in(folder), ROWS)


@pytest.fixture
def copy(owners, tmp_path):
    return shutil.copytree(owners[0], tmp_path / "copy")


def test_a_plugin_is_named_by_all_that_it_runs(owners):
    _, suite, warnings = owners
    modules = {"helper", "hidden", "tools.deep", "tools.deep.rare", "tools.deep.rarer"}
    assert (set(suite.modules), suite.packages) == (modules, {"numpy": numpy.__version__})
    assert (warnings, set(suite.cases[-1].rewards)) == ([], {0.5, 1.5})


def test_a_copy_passes_with_other_line_ends_and_other_files(owners, copy):
    (copy / "helper.py").write_bytes(FILES["helper.py"].replace("\n", "\r\n").encode())
    (copy / "unused.py").write_text("changed = True")
    assert check_reward(plugin_in(copy), owners[1]) is None


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("helper.py", "def same(a, b):\n    return a is b", r"copy/helper\.py is not the owner's"),
        ("lib/hidden.py", "x = 1", r"copy/lib/hidden\.py is not the owner's"),
        ("tools/deep/rarer.py", None, r"tools/deep/rarer\.py is missing"),
        ("helper.py", None, "No module named 'helper'"),
        (
            "bonus.txt",
            "1",
            r"here and for the owner, .*reward\.py:mine gave \(1\.0,\) and \(0\.5,\)",
        ),
        ("bonus.txt", None, r"FileNotFoundError: .*bonus\.txt"),
    ],
)
def test_a_copy_that_differs_is_told_where(owners, copy, name, text, message):
    if text is None:
        (copy / name).unlink()
    else:
        (copy / name).write_text(text)
    with pytest.raises(UserError, match=message):
        check_reward(plugin_in(copy), owners[1])


def test_a_stale_module_is_named_even_if_the_plugin_no_longer_loads_with_it(tmp_path):
    (tmp_path / "reward.py").write_text("from helper import mine")
    (tmp_path / "helper.py").write_text("def mine(completions): return [0] * len(completions)")
    suite, _ = record_reward_suite(plugin_in(tmp_path), ROWS)
    (tmp_path / "helper.py").write_text("")
    with pytest.raises(UserError, match=r"helper\.py"):
        check_reward(plugin_in(tmp_path), suite)


def test_another_version_of_a_package_is_named(owners, copy):
    with pytest.raises(UserError, match=r"the owner has numpy==1\.0, and this node 2"):
        check_reward(plugin_in(copy), replace(owners[1], packages={"numpy": "1.0"}))


def test_a_random_reward_gives_no_cases(tmp_path):
    code = "import random\ndef mine(completions): return [random.random() for _ in completions]"
    (tmp_path / "reward.py").write_text(code)
    suite, (warning,) = record_reward_suite(plugin_in(tmp_path), ROWS)
    assert suite.cases == ()
    assert "gives other results each time" in warning


def test_a_reward_that_fails_on_the_simplest_completion_is_refused(tmp_path):
    (tmp_path / "reward.py").write_text("def mine(completions, solution): ...")
    with pytest.raises(UserError, match=r"the reward mine failed .*'solution'.* completion '1'"):
        record_reward_suite(plugin_in(tmp_path), ROWS)
