"""With friends, the update is the one that a lone learner makes, whatever befalls them."""

import logging
import math
from unittest.mock import Mock

import numpy as np
import pytest

from node.compute.launch import start_compute
from node.engines.choice import EngineChoice
from node.errors import Refused
from node.model.gradient import Gradient
from node.protocol.fields import digest_of
from node.protocol.gradients import SUMS, GradientPiece, GradientRequest, WeightsRequest
from node.runtime.child import ChildFailed
from tests.support.friends import Club
from tests.support.lora import Adapted
from tests.support.network import virtually
from trainer.config import LoraConfig

ROUNDING = 1e-4
LOSSES = ("grpo", "dapo", "dr_grpo", "gspo", "cispo")


async def steps(club, count, rounding=ROUNDING):
    """Their seconds."""
    taken = [await club.take_step() for _ in range(count)]
    assert max(off for _, off in taken) < rounding
    return [seconds for seconds, _ in taken]


def times(factor):
    return lambda gradient: Gradient(gradient.values * np.float32(factor), gradient.sums)


def soaked(*values):
    return pytest.param(*values, marks=pytest.mark.soak)


@pytest.mark.parametrize(
    ("loss", "friends"),
    [
        (loss, friends) if friends == 1 + number % 3 else soaked(loss, friends)
        for number, loss in enumerate(LOSSES)
        for friends in (1, 2, 3)
    ],
)
@virtually
async def test_the_update_is_a_lone_learners(tiny, tmp_path, loss, friends):
    """Two updates a step, so that the second has ratios and weights that were never published."""
    settings = {"loss": loss, "optimizer_steps": 2, "kl_coefficient": 0.1, "mask_truncated": True}
    async with Club(tiny, tmp_path, friends, scale_rewards="batch", **settings).open() as club:
        await steps(club, 1)
        audited = club.trained()
        club.friends[0].sends = 2  # Each job of this one is answered twice.
        await steps(club, 1)
        assert all(np.greater(club.trained(), audited))
        for name, value in club.lone_metrics.items():
            if name != "compute_seconds":
                assert club.metrics[name] == pytest.approx(value, rel=1e-3, abs=1e-6), name

        club.friends[-1].device.before_adding = club.tasks[-1].cancel  # It dies in mid-job.
        await steps(club, 1)
        assert club.tasks[-1].cancelled()


@pytest.mark.parametrize(
    ("precision", "in_int4", "rounding"),
    [("fp32", True, ROUNDING), ("fp16", False, 0.01), soaked("bf16", True, 0.05)],
)
@virtually
async def test_so_it_is_in_16_bits_and_on_a_base_in_4(tiny, tmp_path, precision, in_int4, rounding):
    settings = {"precision": precision, "in_int4": in_int4, "optimizer_steps": 2}
    async with Club(tiny, tmp_path, 1, **settings).open() as club:
        await steps(club, 1, rounding)
        audited = club.trained()
        await steps(club, 1, rounding)
        assert club.trained() > audited


@virtually
async def test_so_it_is_where_the_kl_term_is_against_an_adapter_that_the_run_began_with(
    tiny, tmp_path
):
    first = Adapted(tiny.folder, tmp_path / "first").policy(1)
    settings = {"lora": LoraConfig(4, adapter=str(first)), "kl_coefficient": 1, "unbiased_kl": True}
    async with Club(tiny, tmp_path / "run", 1, **settings).open() as club:
        await steps(club, 3)
        assert club.friends[0].key.public in club._shared._done_by


@virtually
async def test_friends_shorten_a_step_and_one_that_would_not_gets_no_job(tiny, tmp_path):
    async with Club(tiny, tmp_path, 0).open() as club:
        (*_, alone) = await steps(club, 3)
    async with Club(tiny, tmp_path / "shared", 3).open() as club:
        slow = club.friends[2]
        slow.device.slowdown = 30
        (*_, shared) = await steps(club, 3)
        assert shared < 0.42 * alone
        assert slow.key.public not in club._shared._done_by


@virtually
async def test_a_friend_that_falls_asleep_costs_little_and_then_nothing(tiny, tmp_path):
    async with Club(tiny, tmp_path, 0).open() as club:
        alone = await steps(club, 5)
    async with Club(tiny, tmp_path / "shared", 1).open() as club:
        await steps(club, 2)
        club.friends[0].device.slowdown = 1e6
        first, *later = np.divide(await steps(club, 3), alone[2:])
        assert first < 1.2
        assert later == pytest.approx([1, 1])


@pytest.mark.parametrize("factor", [soaked(-1), 1.1, soaked(0), soaked(math.nan)])
@virtually
async def test_a_broken_card_is_named_before_any_gradient_of_it_counts(
    tiny, tmp_path, caplog, factor
):
    async with Club(tiny, tmp_path, 2).open() as club:
        broken, sound = club.friends
        broken.device.spoil = times(factor)
        await steps(club, 3)
        assert "its gradient was" in broken.member.fault
        assert not any((broken.member.slashed, broken.member.totals.credit, sound.member.fault))
        assert sound.member.totals.credit == sound.member.totals.gradient_tokens > 0
        warnings = [each.message for each in caplog.records if each.levelno == logging.WARNING]
        assert any(text.startswith("friend-0 (key") for text in warnings)
        assert any("gives this node no more gradient jobs: its gradient" in t for t in warnings)

        broken.device.spoil = times(1)
        club.pipeline.pool.certify(broken.key.public)
        await steps(club, 6)
        assert broken.member.totals.gradient_tokens


@pytest.mark.parametrize("factor", [1e4, math.nan, soaked(math.inf)])
@virtually
async def test_a_gradient_that_is_huge_or_not_finite_is_refused_at_once(tiny, tmp_path, factor):
    async with Club(tiny, tmp_path, 1).open() as club:
        await steps(club, 2)
        club.friends[0].device.spoil = times(factor)
        await steps(club, 2)
        assert club.friends[0].member.fault


@virtually
async def test_an_audit_finds_a_card_that_has_broken_since_it_passed(tiny, tmp_path):
    draws = [1.0]
    async with Club(tiny, tmp_path, 1, audit_draw=lambda: draws[0]).open() as club:
        await steps(club, 2)
        club.friends[0].device.spoil = times(-1)
        _, off = await club.take_step()
        assert off > 0.1
        draws[0] = 0.0
        await steps(club, 2)
        assert club.friends[0].member.fault


@virtually
async def test_a_friend_with_too_little_memory_says_so_to_both_sides(tiny, tmp_path, caplog):
    async with Club(tiny, tmp_path, 1).open() as club:
        (friend,) = club.friends
        compute = start_compute(club.recipe, EngineChoice(max_memory=1 << 40))
        friend.device.device = compute.gradients
        await steps(club, 2)
        compute.policy.budget.limit = 1
        trained = club.trained()
        await steps(club, 3)
        assert (club.trained(), friend.member.fault) == (trained, "")
        assert caplog.text.count("more than --max-memory allows") == 2


@virtually
async def test_a_friend_whose_first_job_fails_is_soon_tried_again(tiny, tmp_path):
    async with Club(tiny, tmp_path, 1).open() as club:
        (friend,) = club.friends
        friend.device.before_adding = Mock(side_effect=ChildFailed("it was killed"))
        await steps(club, 1)
        assert club.trained() == [0]
        friend.device.before_adding = lambda: None
        await steps(club, 3)
        assert friend.key.public in club._shared._done_by


@virtually
async def test_only_a_piece_of_the_job_in_hand_is_taken_and_only_from_a_friend(tiny, tmp_path):
    async def refusal(friend, record, file=None):
        with pytest.raises(Refused) as refused:
            await friend.caller.call(friend.caller.sign(record), file=file)
        return refused.value.reason

    async with Club(tiny, tmp_path, 1).open() as club:
        (friend,) = club.friends
        sent = []
        club.owner.before_adding = lambda: sent.extend(club.service._gradients._handed_out.values())
        await steps(club, 2)
        (file,) = club.files.write_vector(club.owner.vector())
        old = GradientPiece(sent[-1].job.digest, 0, digest_of(file), 1.0, (0.0,) * len(SUMS))
        assert await refusal(friend, old, file) == "stale"
        assert await refusal(friend, WeightsRequest(sent[-1].job.body.weights[0])) == "stale"
        friend.member.invite = club.pipeline.pool.visitors_invite(friend.key.public)
        assert await refusal(friend, GradientRequest(10**6)) == "not-certified"
