import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.runs import drain

MARKUP = "</script><img src=x onerror=alert(1)>"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_the_curves_grow_and_a_name_stays_text_live_and_saved(commands):
    joining = commands.bootstrap()
    commands.run("trainer", "init", "--tasks", "tiny")
    config = commands.folder / "run.toml"
    config.write_text(
        config.read_text().replace("steps = 50", "steps = 5000").replace("0.001", "1e-5")
    )
    trainer, ready = commands.start("trainer", "trainer", "start", config, *joining)
    events = drain(trainer)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page, errors, requests = browser.new_page(), [], []
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", errors.append)
        page.on("request", lambda request: requests.append(request.url))
        page.goto(ready["dashboard"])
        expect(page.locator("#saved")).to_have_text("No step has been published.")

        commands.start("worker", "node", "start", "--name", MARKUP, *joining)
        curve = "document.querySelector('polyline.reward').points.length"
        for points in (1, 8):
            while page.evaluate(curve) < points:
                page.wait_for_timeout(200)
        expect(page.locator("#nodes")).to_contain_text(MARKUP)
        expect(page.locator("#samples article")).to_have_count(3)
        assert page.locator("#timeline rect").count() >= 8
        assert all(url.startswith(ready["dashboard"]) for url in requests)

        page.goto("about:blank")
        commands.json("trainer", "stop", "--home", "trainer")
        assert trainer.wait(60) == 0
        steps = [each for each in map(json.loads, events) if each["event"] == "step"]
        (saved,) = commands.folder.glob("trainer/results/*/dashboard.html")
        page.set_viewport_size({"width": 360, "height": 700})
        page.goto(saved.as_uri())
        expect(page.locator("#state")).to_have_text("finished")
        expect(page.locator("#nodes")).to_contain_text(MARKUP)
        assert page.evaluate(curve) == len(steps)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert (page.locator("img").count(), errors) == (0, [])
