from importlib.util import find_spec
from pathlib import Path


def test_no_benchmark_hides_a_library_from_the_others():
    """Python looks in a script's own folder first."""
    names = [path.stem for path in (Path(__file__).parents[1] / "benchmarks").glob("*.py")]
    assert names
    assert [name for name in names if find_spec(name)] == []
