import asyncio
import errno
import logging
import os
import signal
import subprocess
import sys
import threading

import pytest

from node.cli.command import run_until_stopped
from node.errors import DiskFull, cause_of
from node.runtime.concurrency import background
from node.runtime.disk import full_disk_in, trouble, waiting_for_room
from node.runtime.files import append, write_atomically
from node.runtime.status import Status, read_status
from tests.support.waiting import eventually, wait_for

DATA = bytes(100_000)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT])
def test_a_full_disk_and_a_quota_are_known_in_whatever_a_library_raises(code):
    plain = OSError(code, os.strerror(code))
    hiding = RuntimeError("unexpected pos 64 vs 0")
    hiding.__context__ = plain
    for error in (plain, hiding, Exception(f"I/O error: {plain.strerror} (os error {code})")):
        assert str(full_disk_in(error, "/home")) == f"the disk of /home is full ({plain.strerror})"
    assert full_disk_in(OSError(errno.EIO, "Input/output error"), "/home") is None


def test_no_cause_is_empty():
    errors = (TimeoutError(), OSError(" "), ValueError("why"))
    assert list(map(cause_of, errors)) == ["TimeoutError", "OSError", "why"]


def test_outside_a_daemon_a_full_disk_is_an_error_that_tears_nothing(disk):
    path = disk.path / "file"
    write_atomically(path, b"old\n")
    disk.fill(but=20_000)
    with pytest.raises(DiskFull, match=r"disk of .*file is full"):
        write_atomically(path, DATA)
    with pytest.raises(OSError, match="No space"):
        append(path, DATA)
    assert (path.read_bytes(), len(list(disk.path.iterdir()))) == (b"old\n", 2)


async def test_a_daemon_says_once_that_it_waits_and_goes_on_when_there_is_room(disk, caplog):
    caplog.set_level(logging.INFO)
    disk.fill()
    with waiting_for_room():
        paths = [disk.path / name for name in "ab"]
        writing = asyncio.gather(*(asyncio.to_thread(write_atomically, p, DATA) for p in paths))
        assert "is full" in await eventually(trouble)
        disk.free()
        await writing
    assert ([each.read_bytes() for each in paths], trouble()) == ([DATA] * 2, None)
    assert (caplog.text.count("waiting for room"), caplog.text.count("is room")) == (1, 1)


def once_it_waits(act):
    def wait_and_act():
        wait_for(trouble)
        act()

    threading.Thread(target=wait_and_act, daemon=True).start()


def test_ctrl_c_ends_a_wait_that_holds_the_event_loop_still(disk):
    async def work():
        once_it_waits(lambda: os.kill(os.getpid(), signal.SIGINT))
        with pytest.raises(DiskFull):
            write_atomically(disk.path / "file", DATA)
        await asyncio.Event().wait()

    disk.fill()
    assert run_until_stopped(work()) is False


def test_a_save_after_ctrl_c_waits_for_room(disk):
    async def work():
        try:
            os.kill(os.getpid(), signal.SIGINT)
            await asyncio.Event().wait()
        finally:
            once_it_waits(disk.free)
            write_atomically(disk.path / "file", DATA)

    disk.fill()
    assert run_until_stopped(work()) is False
    assert (disk.path / "file").read_bytes() == DATA


async def test_the_status_tells_of_the_full_disk_that_it_is_on(disk, monkeypatch):
    monkeypatch.setattr("node.runtime.status._WRITE_SECONDS", 0.01)
    status = Status("key", "name")
    with waiting_for_room():
        async with background(status.keep_written(disk.path)):
            await eventually(lambda: read_status(disk.path))
            disk.fill()
            status.peers = 3
            await eventually(lambda: read_status(disk.path).state == "stuck")
            assert "waiting for room" in read_status(disk.path).activity
            assert "is full" in status.trouble()
            disk.free()
            await eventually(lambda: read_status(disk.path) == status)


def test_a_log_on_a_full_disk_has_whole_lines_and_catches_up(disk):
    script = """if True:
        import logging
        from node.runtime.logs import start_logging
        start_logging()
        for text in ("a" * 3000, "b" * 3000, "c"):
            logging.warning(text)
            input("logged\\n")
    """
    pipe = subprocess.PIPE
    path = disk.path / "log"
    with (
        path.open("wb") as log,
        subprocess.Popen(
            [sys.executable, "-c", script], stdin=pipe, stdout=pipe, stderr=log, bufsize=0
        ) as process,
    ):
        seen = []
        for act in (disk.fill, disk.free, lambda: None):
            process.stdout.readline()
            seen.append([len(line.split()[1]) for line in path.read_text().splitlines()])
            act()
            process.stdin.write(b"\n")
    assert seen == [[3000], [3000], [3000, 3000, 1]]
