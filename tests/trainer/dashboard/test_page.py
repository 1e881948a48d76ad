"""The page of a real trainer."""

import json
import signal

import pytest
from playwright.sync_api import expect

from tests.support.browser import SLOW_BROWSERS, open_browser
from tests.support.runs import PRIVATE, drain

MARKUP = "</script><img src=x onerror=alert(1)>"


@pytest.mark.parametrize("browser", SLOW_BROWSERS)
def test_the_live_page_follows_the_trainer_and_ctrl_c_saves_it(commands, browser):
    joining = commands.bootstrap()
    commands.run("trainer", "init", "--tasks", "tiny")
    config = commands.folder / "run.toml"
    text = config.read_text().replace("steps = 50", "steps = 5000").replace("0.001", "1e-5")
    config.write_text(text.replace("held_out = 100", "held_out = 0"))
    trainer, ready = commands.start("trainer", "trainer", "start", config, *joining)
    events = drain(trainer)
    with open_browser(browser) as page:
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(ready["dashboard"])
        expect(page.locator("#activity")).to_contain_text("step 1 is waiting for")

        commands.start("worker", "node", "start", "--name", MARKUP, "--ticket", ready["ticket"])
        curve = "charts.get('learning')?.data[0] ?? []"
        while len(page.evaluate(curve)) < 8:
            page.wait_for_timeout(200)
        expect(page.locator("#nodes")).to_contain_text(MARKUP)
        assert page.locator("#timeline rect").count() >= 8
        page.fill("#step", "2")
        expect(page.locator("#samples")).to_contain_text(f"Step 2, by {MARKUP}")
        first = page.locator("#samples").inner_text()
        page.click("#next")
        expect(page.locator("#samples")).not_to_have_text(first, use_inner_text=True)
        count = int(page.locator("#place").inner_text().removeprefix("group 2 of "))
        for place in range(3, count + 1):
            page.click("#next")
            expect(page.locator("#place")).to_have_text(f"group {place} of {count}")
        expect(page.locator("#next")).to_be_disabled()
        expect(page.locator("#samples")).to_contain_text("Step 2, by")
        assert all(url.startswith(ready["dashboard"]) for url in requests)

        trainer.send_signal(signal.SIGSTOP)
        try:
            expect(page.locator("#state")).to_have_text("not answering", timeout=30_000)
            assert page.title().endswith("not answering")
        finally:
            trainer.send_signal(signal.SIGCONT)
        expect(page.locator("#state")).to_have_text("running", timeout=30_000)
        drawn = page.evaluate(curve)
        assert drawn == [*range(1, len(drawn) + 1)]

        page.goto("about:blank")
        trainer.send_signal(signal.SIGINT)
        assert trainer.wait(60) == 0
        steps = [each["step"] for each in map(json.loads, events) if each["event"] == "step"]
        (saved,) = commands.folder.glob("trainer/results/*/dashboard.html")
        page.goto(saved.as_uri())
        expect(page.locator("#state")).to_have_text("stopped")
        expect(page.locator("#nodes")).to_contain_text(MARKUP)
        assert (page.evaluate(curve), page.locator("img").count()) == (steps, 0)


@pytest.mark.parametrize("browser", SLOW_BROWSERS)
def test_a_finished_page_follows_the_run_when_it_is_resumed(commands, browser):
    config = commands.folder / "run.toml"
    config.write_text(PRIVATE.replace("100000", "3"))
    trainer, ready = commands.start("trainer", "trainer", "start", config)
    with open_browser(browser) as page:
        page.goto(ready["dashboard"])
        commands.start("worker", "node", "start", "--ticket", ready["ticket"])
        assert trainer.wait(120) == 0
        page.wait_for_timeout(1500)
        expect(page.locator("#state")).to_have_text("finished")

        config.write_text(PRIVATE)
        trainer, again = commands.start("trainer", "trainer", "start", config, "--local", 1)
        drain(trainer)
        assert again["dashboard"] == ready["dashboard"]
        expect(page.locator("#state")).to_have_text("running", timeout=60_000)
        expect(page.locator("#figures")).to_contain_text("/ 100000")
