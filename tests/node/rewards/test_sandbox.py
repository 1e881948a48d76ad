"""What a user is told where bubblewrap does not work. A script stands in for it."""

import sys

import pytest

from node.rewards import sandbox

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the sandbox needs Linux")

FAILING = """#!/bin/sh
if [ "$1" = --version ]; then echo bubblewrap {}; else echo bwrap: not allowed >&2; exit 1; fi
"""


@pytest.mark.parametrize(
    ("version", "restricted", "advice"),
    [
        ("0.6.1", "1", "is bubblewrap 0.6, which is too old; install it with"),
        ("0.11.0", "1", "apparmor_restrict_unprivileged_userns is 1; as root, copy deploy/bwrap"),
        ("0.8.0", "0", "(bwrap: not allowed); it needs unprivileged user namespaces"),
    ],
)
def test_the_cause_and_its_remedy_are_named(tmp_path, monkeypatch, version, restricted, advice):
    (tmp_path / "bwrap").write_text(FAILING.format(version))
    (tmp_path / "bwrap").chmod(0o755)
    (tmp_path / "kernel").mkdir()
    (tmp_path / "kernel/apparmor_restrict_unprivileged_userns").write_text(f"{restricted}\n")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sandbox, "_SETTINGS", tmp_path)
    assert advice in sandbox.sandbox_problem.__wrapped__()
