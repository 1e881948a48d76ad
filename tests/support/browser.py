import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
needs_chromium = pytest.mark.skipif(
    not shutil.which("chromium"), reason="Chromium is not installed"
)


@contextmanager
def open_browser():
    """A page on which no script may fail."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page, errors = browser.new_page(), []
        page.on("pageerror", errors.append)
        page.on("console", lambda told: "Security Policy" in told.text and errors.append(told.text))
        yield page
        assert errors == []
