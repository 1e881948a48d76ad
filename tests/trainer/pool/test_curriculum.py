from collections import Counter

import pytest
from msgspec.structs import replace

from node.protocol.manifest import DownweightedTasks
from node.protocol.pool import Invite
from node.protocol.tasks import Draw
from tests.support.bench import NONE, SIGNAL, Bench
from tests.support.network import RECIPE

SOURCES = (replace(RECIPE.sources[0], count=10),)
INVITE = Invite("0" * 64, "0" * 64, ("number",), False)


def drawn(downweighted, count=6000):
    return Counter(
        Draw("0" * 64, INVITE, 0, n).task(replace(RECIPE, sources=SOURCES), downweighted)[1]
        for n in range(count)
    )


def test_a_downweighted_task_is_drawn_by_its_weight_and_the_others_as_before():
    counts = drawn(DownweightedTasks(0.25, (bytes([0b11110000, 0b10]),)))
    shares = [counts[number] / counts.total() for number in range(10)]
    assert shares == pytest.approx([0.16] * 4 + [0.04] * 4 + [0.16, 0.04], abs=0.015)
    assert (
        drawn(DownweightedTasks(0.25, ()), 200)
        == drawn(DownweightedTasks(0.25, (bytes(1),)), 200)
        == drawn(None, 200)
    )
    assert len(drawn(DownweightedTasks(1e-9, (b"\xff\xff",)), 200)) == 10


def test_a_task_rests_from_a_group_without_signal_until_one_with():
    bench = Bench(
        recipe=replace(RECIPE, sources=SOURCES, downweights_tasks=True), no_signal_weight=0.5
    )
    worker, curriculum = bench.join(), bench.curriculum
    curriculum.published(f"{0:064}", first := curriculum.now())
    invite, last = bench.member(worker).invite, {}
    for slot in range(30):
        last[
            Draw(bench.run.digest, invite, 0, slot).task(replace(RECIPE, sources=SOURCES), first)[1]
        ] = slot % 3 == 0
        bench.submit(worker, 0, slot, SIGNAL if slot % 3 == 0 else NONE)
        bench.judge()
    downweighted = {number for number in range(10) if curriculum.now().has(0, number)}
    assert downweighted == {number for number, had_signal in last.items() if not had_signal}
    assert curriculum.share == len(downweighted) / 10
