"""The page of a run with 1,000 members and 5,000 steps, from a real `Dashboard`."""

import asyncio
import json
import math
import shlex
from functools import partial
from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from node.net.heads import Heads
from node.proof.rollouts import Completion, Group
from node.protocol.diagnosis import Cause, Diagnosis
from node.protocol.run import Head, Policy
from node.runtime.status import Status
from node.transfer.catalog import Catalog
from tests.support.bench import OWNER, SIGNAL, Bench
from tests.support.browser import BROWSERS, open_browser
from tests.support.tiny import tiny_config
from trainer.dashboard.dashboard import Dashboard
from trainer.dashboard.samples import Samples
from trainer.diagnosis.bulletin import Bulletin
from trainer.metrics.events import Events
from trainer.metrics.gain import Share
from trainer.metrics.timeline import Timeline
from trainer.pool.batches import AcceptedGroup
from trainer.state.evidence import replay_command
from trainer.state.rollouts import RolloutStore
from trainer.state.transcripts import Transcripts

STEPS, SPIKE, LONG = 5000, 1234, "W" * 64


def figures_of(step):
    reward = 0.5 + math.sin(step / 500) / 3
    parts = {"rewards/exact": reward, "rewards/brief": 0.25}
    others = {
        "completion_tokens": 17.5,
        "completion_tokens_max": 40,
        "delta_bytes": 9,
        "seconds": 60,
        "speedup": 4.26,
    }
    spike = {"grad_norm": 987.6543 if step == SPIKE else 1.0, "kl": math.nan}
    return {"event": "step", "step": step, "reward": reward, **parts, **others, **spike}


def members_in(bench, evidence):
    keys = [bench.join() for _ in range(999)]
    for n, key in enumerate(keys):
        name = {
            0: LONG,
            1: "twin",
            2: "twin",
            997: "Zo\N{LATIN SMALL LETTER E WITH DIAERESIS}\N{RIGHT SINGLE QUOTATION MARK}s laptop",
            998: "laggard",
        }.get(n, f"node-{n}")
        member, policy = bench.member(key), STEPS - 40 * (name == "laggard")
        member.heartbeat = replace(member.heartbeat, name=name, metrics={"policy": policy})
    evidence.mkdir()
    for key in keys[3:5]:
        bench.submit(key, 0, 0, SIGNAL)
        bench.judge("fraud", "sampling")
        (evidence / f"{key.public}.evidence").touch()
    bench.member(keys[4]).evidence_policy = "f" * 64
    (evidence / bench.member(keys[3]).evidence_policy).mkdir()
    return keys


async def saved_page(tiny, folder):
    bench, evidence = Bench(recipe=tiny.recipe), folder / "my evidence"
    keys = members_in(bench, evidence)
    lines = (json.dumps(figures_of(step)) + "\n" for step in range(1, STEPS + 1))
    (metrics := folder / "metrics.jsonl").write_text("".join(lines))
    store = RolloutStore(folder / "rollouts", math.inf, tiny.sampling, lambda _: "twin", int)
    gradings = {0: SimpleNamespace(parts={"exact": [1, 1, 0.5]})}
    submission = SimpleNamespace(
        author=keys[1].public, step=0, accepted_by={0: ""}, gradings=gradings
    )
    for step, rewards in ((40, (1.0, 1.0, 0.5)), (STEPS, (0.0, 0.0, 0.0))):
        group = Group(0, (1, 5), (Completion((step % 3, 6), ()),) * 3, rewards)
        await store.keep(step, [AcceptedGroup(submission, group)], "trained")
    heads, newest = Heads(bench.run, folder / "head"), Policy(STEPS, "0" * 64)
    heads.take(OWNER.sign(Head(1, "running", newest, newest), bench.run.digest))
    bulletin = Bulletin(Status(OWNER.public, "test", run_name="test"))
    bulletin.end(Diagnosis(Cause.FINISHED, "fine", "The run has finished: all steps are done."))
    events = Events(False, metrics, STEPS)
    events.accuracy = {0: 0.125, STEPS - 10: 0.75}
    friends = [Share(bench.member(key).heartbeat.name, key.public, 0.04) for key in keys[:20]]
    events.shares = lambda: [Share("this machine", "", 0.2), *friends]
    await Dashboard(
        *(tiny_config(STEPS), bench.steps, bench.run, heads, Catalog({}), bench.pool, bench.jobs),
        *(Timeline(), events),
        *(Samples(Transcripts(folder / "rollouts", tiny.description, tiny.recipe)),),
        *(partial(replay_command, folder=evidence, code=["--allow-code"]), bulletin),
    ).save(path := folder / "dashboard.html")
    return path, keys


@pytest.fixture(scope="module", params=BROWSERS)
def opened(request, tiny, tmp_path_factory):
    path, keys = asyncio.run(saved_page(tiny, tmp_path_factory.mktemp("large")))
    with open_browser(request.param) as page:
        if request.param == "chromium":
            page.context.set_offline(True)
        yield page, path, keys


@pytest.fixture
def page(opened):
    opened[0].set_viewport_size({"width": 1280, "height": 900})
    opened[0].goto(opened[1].as_uri())
    return opened[0]


def point_at(page, chart, step):
    """Zooms in by dragging, as a user would, until the step has a pixel of its own."""
    (over := page.locator(f"#{chart} .u-over")).scroll_into_view_if_needed()
    box = over.bounding_box()

    def move(offset):
        x = page.evaluate(f"charts.get('{chart}').valToPos({step}, 'x')")
        page.mouse.move(box["x"] + x + offset, box["y"] + 20)

    for _ in range(2):
        move(-min(9, step / 12))
        page.mouse.down()
        move(20)
        page.mouse.up()
    move(0)


def test_a_spike_of_one_step_is_drawn_and_its_exact_value_can_be_read(page):
    assert page.evaluate("charts.get('grad_norm').scales.y.max") > 987
    point_at(page, "grad_norm", SPIKE)
    expect(page.locator("#grad_norm .u-value")).to_have_text([str(SPIKE), "987.6543"])


def test_the_parts_of_the_reward_the_lengths_and_the_ending_are_shown(page):
    expect(page.locator("#parts .u-label")).to_have_count(3)
    expect(page.locator("#parts .u-series", has_text="brief")).to_contain_text("0.25")
    expect(page.locator("#lengths .u-value")).to_have_text(["5000", "17.5", "40"])
    expect(page.locator("#diagnosis")).to_have_text("The run has finished: all steps are done.")
    assert page.title() == "test: finished"
    expect(page.locator("#episodes")).to_be_hidden()


def test_the_gain_and_who_does_the_work_are_shown(page):
    expect(page.get_by_text("4.3 \N{MULTIPLICATION SIGN}")).to_be_visible()
    rows = page.locator("#shares .row")
    expect(rows).to_have_count(13)
    expect(rows.first).to_have_text("this machine 20%")
    expect(rows.last).to_have_text("9 more 36%")


def test_every_member_can_be_reached_and_found(page, opened):
    rows = page.locator("#nodes tbody tr")
    expect(page.locator("#count")).to_have_text(
        "50 of 1,000 nodes shown: 998 alive, 2 slashed in all"
    )
    expect(page.locator("#figures")).to_contain_text("nodes alive998 of 1000")
    while page.locator("#more").is_visible():
        page.click("#more")
    expect(rows).to_have_count(1000)
    page.fill("#search", opened[2][900].public[:12].upper())
    expect(rows).to_have_count(1)
    expect(rows).to_contain_text("node-900")


def test_two_nodes_of_one_name_differ(page, opened):
    page.fill("#search", "twin")
    expect(page.locator("#nodes .who")).to_have_text(
        [f"twin {k.public[:8]}" for k in opened[2][1:3]]
    )


def test_only_a_node_that_lags_is_marked(page):
    page.fill("#search", "behind")
    expect(page.locator("#nodes .who bdi")).to_have_text(["laggard"])
    expect(page.locator("#nodes .behind")).to_have_text("40 behind")


def test_a_slash_is_explained_with_a_command_that_works_anywhere(page, opened):
    kept, gone = page.locator("#rejections article").all()
    expect(kept).to_contain_text("tokens that the model would not have drawn")
    path = opened[1].with_name("my evidence") / f"{opened[2][3].public}.evidence"
    assert shlex.split(kept.locator(".command").inner_text()) == [
        "intellect-node",
        "verify",
        str(path),
        "--allow-code",
    ]
    expect(kept.locator(".warning")).to_have_count(0)
    expect(gone.locator(".warning")).to_contain_text("cannot be replayed")
    expect(gone.locator(".command")).to_have_count(0)


def test_nothing_is_cut_off_at_360_px(page):
    page.set_viewport_size({"width": 360, "height": 700})
    page.reload()
    expect(page.locator("#nodes .who", has_text=LONG)).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    cut = """[...document.querySelectorAll('#nodes, #nodes td, #rejections, #samples')].filter(
        (it) => it.scrollWidth > it.clientWidth || it.getBoundingClientRect().right > 360)"""
    assert page.evaluate(f"{cut}.length") == 0


def test_an_early_steps_samples_are_coloured_by_their_rewards(page):
    def colours():
        return [each.get_attribute("class") for each in page.locator("#samples .row span").all()]

    assert colours() == ["bad"] * 3
    page.fill("#step", "40")
    expect(page.locator("#samples")).to_contain_text("Step 40, by twin")
    assert colours() == ["good", "good", "fair"]
    expect(page.locator("#samples .row").last).to_contain_text("exact 0.5, 2 tokens")


def test_a_zoom_leaves_the_rollouts_alone_and_a_click_brings_them_into_view(page):
    point_at(page, "learning", 40)
    page.wait_for_timeout(600)
    expect(page.locator("#step")).to_have_value("")
    expect(page.locator("#samples")).not_to_be_in_viewport()
    page.mouse.down()
    page.mouse.up()
    expect(page.locator("#step")).to_have_value("40")
    expect(page.locator("#rollouts")).to_be_focused()
    expect(page.locator("#samples")).to_be_in_viewport()
    expect(page.locator("#samples .command")).to_contain_text("--step 40")
    page.click("#latest")
    expect(page.locator("#samples")).to_contain_text(f"Step {STEPS}, by twin")


def test_the_held_out_legend_has_the_newest_value_and_its_step(page):
    legend = page.locator("#learning .u-series", has_text="held-out")
    expect(legend).to_contain_text("0.75 at step 4990")
    point_at(page, "learning", SPIKE)
    page.mouse.move(0, 0)
    page.evaluate(f"shown.accuracy.push([{STEPS}, 0.875]), draw(shown)")
    expect(legend.locator(".u-value")).to_have_text("0.875")


def test_every_axis_has_a_label(page):
    labels = page.evaluate("[...charts.values()].flatMap((c) => c.axes.map((axis) => axis.label))")
    assert labels[:2] == ["step", "reward"]
    assert all(labels)


@pytest.mark.parametrize(
    "typed", ["zoe", "ZO\N{LATIN CAPITAL LETTER E WITH DIAERESIS}", "zoe's lap"]
)
def test_on_a_phone_the_search_is_on_the_first_screen_and_takes_a_name_as_typed(page, typed):
    page.set_viewport_size({"width": 360, "height": 640})
    page.reload()
    expect(page.locator("#search")).to_be_in_viewport()
    page.fill("#search", typed)
    expect(page.locator("#nodes .who")).to_have_count(1)
    expect(page.locator("#nodes .who")).to_be_in_viewport()
