import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from node.runtime.child import Child
from node.runtime.home import Home
from node.runtime.scratch import ScratchFolder, clear_leftovers
from tests.support.commands import Commands

USES = {
    "folder": "from node.runtime.scratch import ScratchFolder as use",
    "python": "from intellect_node._scratch import scratch_folder as use",
    "file": "from node.runtime.files import writing_atomically; from pathlib import Path\n"
    "use = lambda: writing_atomically(Path(os.environ['TMPDIR'], 'out'))",
}


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def using(kind):
    script = f"import os\n{USES[kind]}\nwith use(): input('in use\\n')"
    pipe = subprocess.PIPE
    process = subprocess.Popen([sys.executable, "-c", script], stdin=pipe, stdout=pipe)
    assert process.stdout.readline()
    return process


@pytest.mark.parametrize("kind", USES)
def test_what_is_in_use_stays_and_what_a_kill_left_is_cleared(temporary, kind):
    mine = temporary / "mine"
    mine.touch()
    with using(kind) as process:
        clear_leftovers()
        assert len(list(temporary.iterdir())) == 2
        process.kill()
    clear_leftovers()
    assert list(temporary.iterdir()) == [mine]


def test_any_command_clears_the_temporary_folder_and_a_daemon_its_home(temporary, tmp_path):
    def open_home():
        with Home(tmp_path):
            pass

    for start in (lambda: Commands(tmp_path).run("node", "--version"), open_home):
        with using("folder") as process:
            process.kill()
        assert list(temporary.iterdir())
        start()
        assert not list(temporary.iterdir())


def test_a_childs_folders_go_with_it(temporary):
    with Child(ScratchFolder) as child:
        assert child.remote.path.exists()
        assert list(temporary.iterdir())
    assert not list(temporary.iterdir())


def test_the_source_makes_no_temporary_folder_in_another_way():
    root = Path(__file__).parents[3]
    sources = (
        path for top in ("node", "trainer", "bootstrap") for path in (root / top).rglob("*.py")
    )
    ways = ("TemporaryDirectory", "NamedTemporaryFile", "mkdtemp", "mkstemp")
    assert [p.name for p in sources if any(w in p.read_text() for w in ways)] == ["scratch.py"]
