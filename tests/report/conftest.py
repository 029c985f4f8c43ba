import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.helpers import require_programs


@pytest.fixture(scope="module")
def browser():
    require_programs("chromium")
    with sync_playwright() as playwright:
        arguments = ["--host-resolver-rules=MAP * ~NOTFOUND"]
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=arguments)


@pytest.fixture
def page(browser, report):
    """It opens the module's `report`, and fails the test on any script error, dialog or request."""
    page, unexpected_events = browser.new_page(offline=True), []
    for name in ("console", "pageerror", "dialog"):
        page.on(name, lambda event: unexpected_events.append(event))
    page.on("request", lambda sent: sent.url.startswith("http") and unexpected_events.append(sent))
    page.goto(report.as_uri())
    yield page
    page.close()
    assert not unexpected_events
