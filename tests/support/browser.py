"""The system's Chromium, driven by Playwright. No browser is ever downloaded."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

_QUIET = ["--disable-background-networking", "--disable-component-update", "--no-first-run"]
_NAMES = "--host-resolver-rules=MAP *.test 127.0.0.1"  # for pages that are not on loopback


@contextmanager
def browser_page(**page_options):
    """A blank page. Without Chromium the test is skipped, or in CI fails."""
    found = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    if found is None:
        lack = pytest.fail if os.environ.get("CI") else pytest.skip
        lack("needs Chromium on PATH, such as Debian's `chromium`")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=found, args=[*_QUIET, _NAMES])
        try:
            yield browser.new_page(**page_options)
        finally:
            browser.close()
