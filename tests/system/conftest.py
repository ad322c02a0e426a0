import contextlib
import shutil

import pytest
from browsing import SIZES
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=20_000)


@contextlib.contextmanager
def _browser_pages(sizes):
    """Pages that must end with no script error, no dialog, and nothing fetched from elsewhere."""
    chromium = shutil.which("chromium")
    assert chromium, "install chromium"
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        pages, trouble = [browser.new_page(viewport=size) for size in sizes], []
        for page in pages:
            page.on("pageerror", lambda error: trouble.append(error))
            page.on("dialog", lambda dialog: trouble.append(dialog))
            page.on("console", lambda said: "Content Security" in said.text and trouble.append(said.text))
            page.on("request", lambda to: to.url.startswith("http://127.0.0.1:") or trouble.append(to.url))
        yield pages
        assert not trouble


@pytest.fixture
def pages(monkeypatch):
    """One for each width, with cookies of its own."""
    monkeypatch.setenv("ASYNCLUSTER_ECHO", "0")
    with _browser_pages(SIZES) as opened:
        yield opened


@pytest.fixture
def page(monkeypatch):
    monkeypatch.setenv("ASYNCLUSTER_ECHO", "0")
    with _browser_pages(SIZES[1:2]) as (opened,):
        yield opened
