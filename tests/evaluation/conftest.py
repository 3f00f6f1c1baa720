import shutil

import pytest

DESKTOP, PHONE = 1200, 360


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="the page tests need Playwright")
    names = ("chromium", "chromium-browser", "google-chrome")
    with playwright.sync_playwright() as driver:
        path = next(
            filter(None, map(shutil.which, [*names, driver.chromium.executable_path])), None
        )
        if not path:
            pytest.skip(
                "the page tests need Chromium: install it, or `playwright install chromium`"
            )
        yield driver.chromium.launch(executable_path=path)


@pytest.fixture
def open_page(browser):
    """Opens an HTML file. The test fails if a page logs an error, or asks for any other file."""
    faults, pages = [], []

    def open_file(path, width=DESKTOP, javascript=True):
        page = browser.new_page(
            viewport={"width": width, "height": 800}, java_script_enabled=javascript, offline=True
        )
        page.on("pageerror", faults.append)
        page.on("console", lambda message: faults.append(message.text))
        page.on("request", lambda request: request.url == path.as_uri() or faults.append(request))
        page.goto(path.as_uri())
        pages.append(page)
        return page

    yield open_file
    for page in pages:
        page.close()
    assert not faults
