import pytest

from tests.support.release import Released, unpack_release


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    return unpack_release(tmp_path_factory.mktemp("release"))


@pytest.fixture
def released(tmp_path, release):
    """Shares its folder with `commands`."""
    started = Released(tmp_path, release)
    assert started.run("node", "--version").stdout == "0.1.0\n"
    yield started
    started.stop()
