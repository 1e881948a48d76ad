import subprocess
import sys

import pytest

WARNING = "give it --shutdown-timeout"
# It stands for torchrun, whose own arguments are all that a rank can see of it.
AGENT = (
    "import subprocess, sys; subprocess.run([sys.executable, '-m', 'trainer', 'start', 'absent'])"
)


@pytest.mark.parametrize(("flags", "warns"), [([], True), (["--shutdown-timeout=3600"], False)])
def test_ranks_that_would_be_killed_before_they_have_saved_say_so(monkeypatch, flags, warns):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    line = [sys.executable, "-c", AGENT, *flags]
    said = subprocess.run(line, capture_output=True, text=True).stderr
    assert "cannot read absent" in said
    assert (WARNING in said) == warns
