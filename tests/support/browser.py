import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
FIREFOX = shutil.which("firefox-esr") or shutil.which("firefox")
# All but loopback goes to a proxy that is not there, so none of its own services is reached.
FIREFOX_QUIET = {"network.proxy.type": 1, "datareporting.policy.dataSubmissionEnabled": False}
for kind in ("http", "ssl"):
    FIREFOX_QUIET |= {f"network.proxy.{kind}": "127.0.0.1", f"network.proxy.{kind}_port": 1}
needs_chromium = pytest.mark.skipif(
    not shutil.which("chromium"), reason="Chromium is not installed"
)
needs_firefox = pytest.mark.skipif(not FIREFOX, reason="Firefox is not installed")
_IN_FIREFOX = pytest.param("firefox", marks=[needs_firefox, pytest.mark.soak])
BROWSERS = [pytest.param("chromium", marks=needs_chromium), _IN_FIREFOX]
SLOW_BROWSERS = [pytest.param("chromium", marks=[needs_chromium, pytest.mark.slow]), _IN_FIREFOX]


@contextmanager
def open_browser(name="chromium"):
    """A page on which no script may fail."""
    with sync_playwright() as playwright:
        if name == "firefox":
            browser = playwright.firefox.launch(
                channel="moz-firefox", executable_path=FIREFOX, firefox_user_prefs=FIREFOX_QUIET
            )
        else:
            browser = playwright.chromium.launch(executable_path=shutil.which(name), args=QUIET)
        page, errors = browser.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))  # It takes no built-in.
        page.on("console", lambda told: "Security Policy" in told.text and errors.append(told.text))
        yield page
        browser.close()
        assert errors == []
