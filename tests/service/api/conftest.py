from contextlib import contextmanager

import pytest

from support.server import PATIENCE
from support.toy import fit_toy


@pytest.fixture(scope="session")
def deciding_bundle(tmp_path_factory):
    return fit_toy(tmp_path_factory.mktemp("deciding"), max_error=0.1, val_count=400)


@pytest.fixture(scope="module")
def visit():
    """Opens a page, and checks that it kept to its origin and to its policy."""
    # Here, since the tests on the newest Python have no Playwright.
    from playwright.sync_api import expect

    from support.browser import browser_page

    expect.set_options(timeout=PATIENCE * 1000)

    @contextmanager
    def open_page(server, path="/", **options):
        addresses, faults = [], []
        with blank.context.browser.new_context(**options) as context:
            context.set_default_timeout(PATIENCE * 1000)
            context.route(lambda url: not url.startswith(server.url), lambda route: route.abort())
            context.on("request", lambda request: addresses.append(request.url))
            context.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
            context.on("weberror", lambda error: faults.append(error.error))
            page = context.new_page()
            policy = page.goto(server.url + path).headers["content-security-policy"]
            assert "default-src 'none'" in policy
            assert "unsafe" not in policy
            yield page
        assert faults == []
        own = (f"{server.url}/", f"blob:{server.url}/")
        assert [address for address in addresses if not address.startswith(own)] == []

    with browser_page() as blank:
        yield open_page
