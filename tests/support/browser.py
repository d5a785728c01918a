"""Chromium for the dashboard's tests, and checks of a rendered page."""

import re
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

_LAYOUT_CHECKS = Path(__file__).with_name("layout_checks.js").read_text()


@contextmanager
def launch_browser(is_required):
    """Yield Chromium. If it is not installed, fail the test if `is_required`, and otherwise skip it.

    Playwright runs an event loop in the calling thread until exit, so `asyncio.run` needs another thread meanwhile.
    """
    chromium_path = shutil.which("chromium")
    if chromium_path is None:
        end_test = pytest.fail if is_required else pytest.skip
        end_test("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium_path, args=["--disable-background-networking"])


@contextmanager
def open_page(browser, base_url, **options):
    """Yield a page with no cookies. Fail on a dialog, a script error, a CSP violation or a request to another URL."""
    unexpected_events = []

    def record_console_error(message):
        # Chromium logs every failed request, and the tests cause some on purpose.
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            unexpected_events.append(message.text)

    def record_external_request(request):
        if not request.url.startswith(base_url):
            unexpected_events.append(request.url)

    with browser.new_context(base_url=base_url, **options) as context:
        context.on("dialog", lambda dialog: unexpected_events.append(dialog))
        context.on("weberror", lambda error: unexpected_events.append(error.error))
        context.on("console", record_console_error)
        context.on("request", record_external_request)
        yield context.new_page()
    assert not unexpected_events


def find_layout_problems(page):
    """Return a description of each text that is cut off or fails WCAG AA, and of any horizontal scrolling."""
    return page.evaluate(_LAYOUT_CHECKS)


def assert_readable(page):
    """Check the page for unformatted values and injected markup, and its layout on phones and a desktop."""
    assert not re.search(r"NaN|undefined|null|Infinity|false|\[object", page.locator("body").inner_text())
    assert page.locator("main img, main script, main [onload]").count() == 0
    for width, color_scheme in [(320, "light"), (390, "dark"), (1280, "dark"), (1280, "light")]:
        page.set_viewport_size({"width": width, "height": 900})
        page.emulate_media(color_scheme=color_scheme)
        problems = find_layout_problems(page)
        assert not problems, f"at {width} px, in {color_scheme} mode: {problems}"
