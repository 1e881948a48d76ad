"""Each cause in a real run: in the terminal, in a browser, in `status` and in Python.

With `-s`, each test prints how long after its cause a diagnosis was shown in all of them.
"""

import re
import signal
import time
from contextlib import contextmanager

import psutil
import pytest
from playwright.sync_api import expect
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

import intellect_node
from tests.support.browser import SLOW_BROWSERS, needs_chromium, open_browser
from tests.support.commands import LOOPBACK
from tests.support.disks import small_disk
from tests.support.models import random_model
from tests.support.terminal import on_terminal
from tests.support.waiting import wait_for

CONFIG = """
model = "{model}"
steps = 100000
tasks = {{ source = "{source}", held_out = 0 {tasks} }}
sampling = {{ {sampling} }}
training = {{ learning_rate = {rate}, max_filtered_groups = 100000, {training} }}
"""
# Files in the folder of the process that runs it say how it behaves.
REWARD = """
import os, time

def moody(completions, **_):
    if os.path.exists("slow"):
        time.sleep(2)
    if os.path.exists("broken"):
        raise RuntimeError("the judge is down")
    return [0.25 if os.path.exists("flat") else len(t) + ord(t[:1] or " ") % 2 for t in completions]
"""
PLUGIN = ("--plugin", "reward.py:moody")


class Watched:
    """A trainer on a terminal, with its page open."""

    def __init__(self, commands, terminal, page, home):
        self.commands, self.terminal, self.page, self.home = commands, terminal, page, home
        self.url = terminal.find(r"the dashboard is at (\S+)")[1]
        self.mark()

    @property
    def ticket(self):
        return self.terminal.find(r"--ticket (\S+)")[1]

    def join(self, name, *flags):
        return self.commands.start(
            name, "node", "start", "--name", name, "--ticket", self.ticket, *flags
        )[0]

    def mark(self):
        """From here on, a new cause can be known."""
        self._place = len(self.terminal.text)
        self.start_clock()

    def start_clock(self):
        self._since = time.monotonic()

    def shows(self, cause, words, level):
        box = self.page.locator("#diagnosis")
        self.terminal.find(words, self._place)
        expect(box).to_have_attribute("data-cause", cause, timeout=60_000)
        expect(box).to_contain_text(re.compile(words))
        wait_for(lambda: self.commands.status(self.home)["diagnosis"]["cause"] == cause)
        print(f"\n{cause}: shown after {time.monotonic() - self._since:.1f} s")
        found = self.commands.status(self.home)["diagnosis"]
        assert (found["level"], box.get_attribute("data-level")) == (level, level)
        assert self.page.title().startswith("\N{WARNING SIGN}") == (level == "alarm")
        self.mark()
        return found

    def has_shown_no_alarm(self):
        assert self.page.evaluate("[...alarms]") == []


@contextmanager
def watched(commands, *flags, browser="chromium", home="owner", before=(), **settings):
    defaults = {"model": "tiny", "source": "tiny", "tasks": "", "rate": 1e-6}
    defaults |= {"sampling": "group_size = 8, max_tokens = 1", "training": "groups_per_step = 8"}
    (commands.folder / "run.toml").write_text(CONFIG.format(**defaults | settings))
    (commands.folder / "reward.py").write_text(REWARD)
    line = commands.line(
        "trainer", ["start", "run.toml", "--home", home, "--listen", LOOPBACK, *flags]
    )
    with open_browser(browser) as page, on_terminal([*before, *line], commands.folder) as terminal:
        run = Watched(commands, terminal, page, home)
        page.goto(run.url)
        page.evaluate("""() => {
            window.alarms = new Set();
            const box = byId("diagnosis");
            setInterval(() => box.dataset.level === "alarm" && alarms.add(box.innerText), 100);
        }""")
        yield run


def groups_of_the_local_worker(commands):
    nodes = commands.json("trainer", "nodes", "--home", "owner")
    return sum(each["accepted"] for each in nodes if "inference" in each["roles"])


def largest_child(process):
    return max(psutil.Process(process.pid).children(), key=lambda each: each.memory_info().rss)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("browser", SLOW_BROWSERS)
def test_a_run_from_its_loading_to_a_crash_and_back(commands, browser):
    folder = commands.folder
    with watched(commands, *PLUGIN, browser=browser, tasks=', reward = "moody"') as run:
        page, terminal = run.page, run.terminal
        expect(page.locator("#state")).to_have_text("loading")
        terminal.find("Ready")
        run.mark()
        run.shows("no-worker", "No worker has joined", "waiting")
        for card in ("learning", "stability", "timeline", "spread", "rejections", "samples"):
            expect(page.locator(f"#{card}")).to_be_hidden()
        run.has_shown_no_alarm()

        small = run.join("small", "--max-disk", "0.00001")
        assert small.wait(60) == 2
        run.shows("workers-declined", r"small \(\w+\): .*checkpoints need", "alarm")

        worker = run.join("laptop")
        terminal.find("step 1: reward")
        terminal.find(r"\d+ s left of this step, .* in all; \d+ of 100,000 steps done")
        (folder / "slow").touch()
        run.mark()
        found = run.shows("grading", "Grading limits the pace", "fine")
        figures = found["figures"]
        assert figures["gain"] <= 1.01 / figures["grading_share"]
        assert "grading.parallel" in found["remedy"]
        told = wait_for(lambda: commands.status("laptop")["diagnosis"])
        assert (told["remedy"], told["details"], told["command"]) == ("", [], "")
        (folder / "slow").unlink()

        commands.run("node", "pause", "--home", "laptop")
        run.mark()
        run.shows("workers-paused", "1 worker is paused", "waiting")
        row = page.locator("#nodes tr", has_text="laptop")
        expect(row.locator(".tag")).to_have_text("paused")
        expect(page.locator("#figures")).to_contain_text("nodes alive1 of 3")
        expect(page.locator("#count")).to_contain_text("1 alive, 1 declined, 1 paused")
        assert intellect_node.diagnose(folder / "owner").cause == "workers-paused"

        (folder / "flat").touch()
        commands.run("node", "resume", "--home", "laptop")
        wait_for(lambda: "generating" in commands.status("laptop")["activity"])
        run.mark()
        found = run.shows("no-signal", "scored the same, 0.25 on average", "alarm")
        assert found["command"].startswith("intellect-trainer try ")
        (folder / "flat").unlink()
        expect(page.locator("#state")).to_have_text("running", timeout=60_000)

        run.mark()
        largest_child(worker).kill()
        run.shows("child-crashed", "1 worker has had a child process crash", "alarm")
        assert re.search(r"a child process \(\d+\) was killed", commands.log("laptop"))
        assert "\x1b" not in commands.log("laptop")

        largest_child(terminal.process).kill()
        found = run.shows("learner-crashed", "The learner has crashed", "alarm")
        assert terminal.process.wait(60) == 1
        page.wait_for_timeout(1500)
        expect(page.locator("#state")).to_have_text("crashed")
        page.fill("#step", "1")
        expect(page.locator("#samples")).to_contain_text("The trainer does not answer")
        (saved,) = folder.glob("owner/results/*/dashboard.html")
        record = saved.read_bytes()

        with on_terminal(commands.as_printed(found["command"], "/"), folder) as again:
            again.find("Ready")
            expect(page.locator("#samples")).not_to_contain_text("not answer", timeout=60_000)
            expect(page.locator("#state")).not_to_have_text("crashed")
            again.process.send_signal(signal.SIGINT)
            expect(page.locator("#state")).to_have_text("stopped", timeout=60_000)
        (folder / "crashed.html").write_bytes(record)
        page.goto((folder / "crashed.html").as_uri())
        expect(page.locator("#state")).to_have_text("crashed")
        expect(page.locator("#diagnosis")).to_contain_text("was killed")


@pytest.mark.soak
@needs_chromium
def test_a_healthy_run_shows_no_alarm_until_its_disk_is_full(commands):
    with (
        small_disk(commands.folder, 64) as disk,
        watched(commands, "--local", 1, home=disk.mount / "owner", before=disk.inside) as run,
    ):
        run.home = disk.path / "owner"
        run.terminal.find("limits the pace")
        run.terminal.find("step 60: reward")
        run.has_shown_no_alarm()
        run.mark()
        disk.fill()
        run.shows("disk-full", "disk is full", "alarm")
        run.page.wait_for_timeout(12_000)  # Longer than it takes to give a silent trainer up.
        expect(run.page.locator("#state")).to_have_text("in trouble")
        disk.free()
        expect(run.page.locator("#state")).to_have_text("running", timeout=60_000)


@pytest.mark.soak
@needs_chromium
@pytest.mark.parametrize(
    ("cause", "settings"),
    [
        (
            "generation",
            {
                "source": "tiny-long",
                "sampling": "group_size = 2, max_tokens = 600",
                "training": "groups_per_step = 1",
            },
        ),
        ("learner", {"training": "groups_per_step = 64, optimizer_steps = 64"}),
    ],
)
def test_the_slowest_part_is_named(commands, cause, settings):
    with watched(commands, *PLUGIN, tasks=', reward = "moody"', **settings) as run:
        run.join("laptop")
        run.terminal.find("step 1: reward")
        run.start_clock()
        found = run.shows(cause, f"{cause[1:]} limits the pace", "fine")
        assert ("invite" in found["command"]) == (cause == "generation")
        run.has_shown_no_alarm()


@pytest.mark.soak
@needs_chromium
def test_a_slow_check_is_named(commands):
    tasks = ', reward = "moody", graded_by = "worker"'
    with watched(commands, *PLUGIN, tasks=tasks) as run:
        (elsewhere := commands.folder / "elsewhere").mkdir()
        words = f"intellect-node start --ticket {run.ticket} --plugin ../reward.py:moody"
        line = commands.as_printed(f"{words} --home node --listen {LOOPBACK}", elsewhere)
        with on_terminal(line, elsewhere) as node:
            run.terminal.find("step 1: reward")
            (commands.folder / "slow").touch()
            run.mark()
            found = run.shows("checking", "Checking limits the pace", "fine")
            assert "invite --certify" in found["command"]
            node.find(r"waiting for .* \(\d+ s\)")


@pytest.mark.soak
@needs_chromium
def test_a_failing_reward_and_a_crash_of_the_trainers_other_child_are_named(commands):
    with watched(commands, *PLUGIN, "--local", 2, tasks=', reward = "moody"') as run:
        run.terminal.find("step 1: reward")
        (commands.folder / "broken").touch()
        run.mark()
        run.shows("reward-failing", "the judge is down", "alarm")
        children = psutil.Process(run.terminal.process.pid).children()
        max(children, key=lambda each: each.nice()).kill()
        run.shows("child-crashed", "A child process of the trainer has crashed", "alarm")


@pytest.mark.soak
@pytest.mark.timeout(600)
@needs_chromium
def test_a_slow_line_shows_as_a_download_and_then_as_the_limit(commands):
    model = commands.folder / "model"
    random_model("qwen2", model, width=384, vocab_size=128, eos_token_id=0)
    letters = Tokenizer(models.BPE({chr(n): n for n in range(128)}, merges=[]))
    letters.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="\0").save_pretrained(model)
    settings = {"model": model, "tasks": ', reward = "moody"', "rate": 1e-3}
    with watched(commands, *PLUGIN, "--max-upload", 1, **settings) as run:
        words = f"intellect-node start --ticket {run.ticket} --home node --listen {LOOPBACK}"
        with on_terminal(commands.as_printed(words, commands.folder), commands.folder) as node:
            run.mark()
            node.find("fetching step 0")
            run.start_clock()
            run.shows("workers-downloading", "1 worker is still downloading", "waiting")
            node.find(r"fetching step 0: [\d.]+ MB of [\d.]+ MB, \d+ s left")
            run.terminal.find("step 3: reward")  # The first steps need no later policy.
            run.start_clock()
            run.shows("line", "A line limits the pace", "fine")
            run.has_shown_no_alarm()


@pytest.mark.soak
@pytest.mark.timeout(600)
@needs_chromium
def test_answers_that_are_all_cut_off_are_named(commands):
    rows = (
        f'{{"question": "Explain what {n} times 17 is.", "answer": "{17 * n}"}}'
        for n in range(50, 99)
    )
    (commands.folder / "math.jsonl").write_text("\n".join(rows))
    settings = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "source": "math.jsonl"}
    with watched(
        commands, "--local", 1, sampling="group_size = 2, max_tokens = 3", **settings
    ) as run:
        run.terminal.find("Ready", seconds=400)
        run.mark()
        wait_for(lambda: groups_of_the_local_worker(commands) >= 32)
        run.start_clock()
        found = run.shows("cut-off", "was cut off at 3 tokens", "alarm")
        assert found["figures"]["max_tokens"] == 3
