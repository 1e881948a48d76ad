import json

import pytest

from tests.support.folders import CASES
from tests.support.offline import offline as offline

CONFIG = f"""
model = "{CASES / "turn-end"}"
steps = 1
sampling = {{ group_size = 2, max_tokens = 1, temperature = 0.01 }}
[tasks]
source = "a.jsonl"
system = "Be brief."
held_out = 0
"""


@pytest.mark.parametrize(
    ("keys", "parts"),
    [
        ('graded_by = "worker"', {"math": 1}),
        ("rewards = { math = 2, mine = 1 }", {"math": 1, "mine": None}),
    ],
)
def test_try_shows_prompts_completions_rewards_and_warnings(offline, keys, parts):
    rows = [{"question": "3+4?\x1b[2J", "answer": 7, "solution": r"\boxed{8}"}] * 2
    (offline.folder / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (offline.folder / "mine.py").write_text("def mine(**_): return [None, None]")
    (offline.folder / "run.toml").write_text(CONFIG + keys)
    command = ("try", "run.toml", "--plugin", "mine.py:mine")
    if "worker" in keys:
        shown = offline.run(*command)
        assert "3+4?\\x1b[2J" in shown
        assert "Reward 1 (math 1), 1 tokens, truncated:\n  | 7\n" in shown
    lines = offline.json(*command)
    groups = [each for each in lines if each["event"] == "group"]
    assert len(groups) == 2
    assert "Be brief." in groups[0]["prompt"].partition("3+4?")[0]
    assert [(c["text"], c["parts"]) for c in groups[0]["completions"]] == [("7", parts)] * 2
    said = " ".join(each.get("warning") or each.get("note", "") for each in lines)
    for warning in ("no signal", "all completions are truncated", "line 1: its own solution"):
        assert warning in said
