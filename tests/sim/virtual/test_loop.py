import asyncio

import pytest

from node.runtime.concurrency import loop_time
from sim.virtual.loop import Deadlock, run_virtually, spend


def test_sleeps_time_outs_and_blocking_work_take_only_virtual_time():
    async def main():
        await asyncio.sleep(1e7)
        await asyncio.gather(asyncio.to_thread(spend, 30), asyncio.to_thread(spend, 20))
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(5):
                await asyncio.to_thread(spend, 60)
        return loop_time()

    assert run_virtually(main()) == pytest.approx(1e7 + 35, abs=1e-3)


def test_a_wait_that_nothing_can_end_is_an_error():
    with pytest.raises(Deadlock):
        run_virtually(asyncio.Event().wait())
