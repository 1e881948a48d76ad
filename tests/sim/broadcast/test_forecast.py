import asyncio
import json

import pytest

from node.runtime.concurrency import loop_time
from sim.broadcast.forecast import BroadcastPlan, forecast
from sim.broadcast.links import Uplink
from tests.support.network import virtually


@virtually
async def test_an_uplink_is_shared_equally():
    async def send(start, size):
        await asyncio.sleep(start)
        await link.send(size)
        return loop_time()

    link = Uplink(rate=10)
    assert await asyncio.gather(send(0, 100), send(5, 100)) == [15, 20]
    assert await asyncio.gather(send(0, 100), send(1, 10)) == [31, 23]
    assert link.sent == 310


def test_with_no_peer_that_serves_the_origin_sends_every_copy():
    result = forecast(BroadcastPlan(10, 1e9, 32, megabits=100, outbound_only=1, churn=0, liars=0))
    assert result["floor_seconds"] == result["origin_alone_seconds"] == pytest.approx(800)
    assert result["origin_copies"] == pytest.approx(10, rel=0.01)
    assert 800 < result["seconds"] < 900


def test_a_swarm_with_churn_and_liars_stays_near_the_floor_and_a_seed_repeats(commands):
    arguments = ("scale", "--nodes", 40, "--shards", 64, "--liars", 0.1, "--report", "report.json")
    (result,) = commands.json("sim", *arguments)
    assert result == json.loads((commands.folder / "report.json").read_text())
    assert result["floor_seconds"] < result["seconds"] < 2 * result["floor_seconds"]
    assert result["seconds"] < result["origin_alone_seconds"]
    assert commands.json("sim", *arguments) == [result]
    (commands.folder / "report.json").write_text("mine")
    assert "is no report" in commands.mistake("sim", *arguments)


@pytest.mark.parametrize(("nodes", "megabits", "measured"), [(4, 100, 23.3), (12, 50, 51.6)])
def test_it_predicts_the_broadcasts_that_the_manual_reports(nodes, megabits, measured):
    plan = BroadcastPlan(nodes, 256 << 20, 128, megabits, 0.001, outbound_only=0, churn=0, liars=0)
    assert forecast(plan)["seconds"] == pytest.approx(measured, rel=0.2)


def test_a_delta_has_the_costs_that_do_not_shrink_with_it():
    whole, small, smaller = (
        forecast(BroadcastPlan(20, 62e9, 64, 590, delta=delta))
        for delta in (None, 0.88e9, 0.0088e9)
    )
    fixed = small["encode_seconds"] + small["rebuild_seconds"]
    assert fixed > 3 * whole["seconds"] * 0.88 / 62
    assert fixed + small["floor_seconds"] < small["seconds"] < fixed + 3 * small["floor_seconds"]
    assert smaller["seconds"] > fixed


def test_the_more_pairs_can_be_punched_the_less_the_origin_sends():
    plans = (
        BroadcastPlan(12, 1e9, 64, 20, 0.08, 0, 1, 0, 0, punching=share) for share in (0, 0.2, 0.7)
    )
    none, few, most = (forecast(plan)["origin_copies"] for plan in plans)
    assert none == pytest.approx(12, rel=0.02)
    assert none > few > most
    assert most < 1.5
