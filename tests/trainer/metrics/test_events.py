import json

from tests.support.damage import DAMAGE
from trainer.metrics.events import Events

STEP = {"version": 1, "event": "step", "step": 1, "reward": float("inf"), "delta_bytes": 7}


def test_odd_lines_of_the_metrics_are_passed_over_and_kept(tmp_path):
    odd = [
        {"step": 1},
        {"event": "step", "step": 2},
        {"event": "evaluation", "step": 2, "accuracy": None},
        {"event": "warning"},
        STEP | {"step": "2"},
        STEP | {"step": 2, "reward": "high"},
        7,
    ]
    good = [STEP, {"event": "evaluation", "step": 1, "accuracy": 0.5}, STEP | {"step": 9}]
    lines = [*DAMAGE.values(), *(json.dumps(each).encode() for each in odd + good)]
    whole = b"".join(line + b"\n" for line in lines)
    path = tmp_path / "metrics.jsonl"
    path.write_bytes(whole + b'{"event": "st')
    events = Events(True, path, first_step=5)
    assert events.history == {1: {"step": 1, "reward": float("inf"), "delta_bytes": 7}}
    assert (events.accuracy, list(events.warnings)) == ({1: 0.5}, [])
    events.saved(5)
    assert path.read_bytes() == whole + b'{"version": 1, "event": "saved", "step": 5}\n'
