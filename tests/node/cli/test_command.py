import asyncio
import os
import signal
import time

import pytest

from node.cli.command import run_until_stopped
from node.errors import GaveUp
from node.runtime.concurrency import Condition


def test_a_signal_stops_the_work_even_if_it_comes_together_with_a_time_out():
    def signal_and_stall():
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.05)  # The loop then finds the signal and the time-out in the same turn.

    async def work():
        asyncio.get_running_loop().call_soon(signal_and_stall)
        await Condition().next(0.02)
        await asyncio.sleep(5)

    assert run_until_stopped(work()) is False


def test_a_second_signal_does_not_cut_the_clean_up_short():
    done = []

    async def work():
        try:
            os.kill(os.getpid(), signal.SIGTERM)
            await asyncio.sleep(5)
        finally:
            os.kill(os.getpid(), signal.SIGTERM)
            await asyncio.sleep(0.05)
            done.append(True)

    assert run_until_stopped(work()) is False
    assert done


def test_a_signal_does_not_hide_a_failure_that_came_before_it():
    async def work():
        try:
            raise GaveUp("not saved")
        finally:
            os.kill(os.getpid(), signal.SIGTERM)
            await asyncio.sleep(5)

    with pytest.raises(GaveUp, match="not saved"):
        run_until_stopped(work())
