import asyncio

from node.protocol.envelope import Key
from node.protocol.pool import JobRequest
from node.runtime.concurrency import background
from trainer.service import long_polls as held_module
from trainer.service.long_polls import LongPolls


async def test_work_for_one_key_wakes_no_other_and_a_repeat_gets_the_same_answer():
    held, requests = LongPolls(), [Key().sign(JobRequest(1)) for _ in range(50)]
    for request in requests:
        held.hold(request)
    first, *others = (asyncio.create_task(held.wait(each.signer)) for each in requests)
    async with background(asyncio.wait(others)):
        held.answer(requests[0].signer, "job")
        assert await first == "job"
        assert not any(each.done() for each in others)
    assert held.has(requests[0])
    assert await held.wait(requests[0].signer) == "job"
    for each in others:
        each.cancel()


async def test_a_request_with_no_work_is_answered_in_the_end(monkeypatch):
    monkeypatch.setattr(held_module, "REQUEST_SECONDS", 0.01)
    (held := LongPolls()).hold(request := Key().sign(JobRequest(1)))
    assert await held.wait(request.signer) is None
