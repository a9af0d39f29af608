"""One server, one browser and one loaded page, which the tests of this package share.

Their scope is the package and not the session, because an idle Gradio server still polls its queue,
and Playwright keeps an event loop running on the main thread.
"""

import gc
import os

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from app import server
from app.page import build
from app.registry import load_registry
from app.tabs import stories
from tests.app.web.browser_helpers import find_program, switch_tab
from tests.support import extract_code, train_on_task

TIMEOUT_MS = 60_000
CHROMIUM_FLAGS = [
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",  # it can reach no other host
    "--disable-gpu",  # emulating one costs more CPU than the page does
]
# An animation in Gradio's row of tabs never ends, and keeps the browser drawing frames.
NO_ANIMATION_CSS = "* { animation: none !important; transition: none !important; }"
RESET_PANELS_JS = """([tab, originals]) => {
    history.replaceState(null, "", `?tab=${new URLSearchParams(location.search).get("tab")}`);
    for (const panel of document.querySelectorAll(`#tab-${tab} request-panel`)) {
        const html = originals.find((html) => html.includes(`<request-panel id="${panel.id}"`));
        if (html) panel.outerHTML = html;
    }
}"""


@pytest.fixture(scope="package")
def models(story_run, tmp_path_factory):
    """The shipped models, a user's story model, two of the manual's task, and one of a table."""
    directory = tmp_path_factory.mktemp("own")
    (directory / "sorting.py").write_text(extract_code("docs/your-own-task.md")[0], "utf-8")
    task = f"{directory / 'sorting.py'}:Sorting"
    train_on_task(directory / "lora", task=task, lora=2)
    train_on_task(directory / "mlp", task=task, train=("mlp",))
    rows = "".join(f"{number}x,{number % 7}\n" for number in range(10, 90))
    (directory / "sevens.csv").write_text(f"problem,answer\n{rows}", "utf-8")
    train_on_task(directory / "sevens", pairs=str(directory / "sevens.csv"))
    runs = (story_run.directory, directory / "lora", directory / "mlp", directory / "sevens")
    return load_registry([str(run) for run in runs], [task])


@pytest.fixture(scope="package")
def url(models):
    with pytest.MonkeyPatch.context() as patch:  # the Stories tab writes two as soon as it opens
        patch.setitem(stories.SLIDERS, "max_tokens", (*stories.SLIDERS["max_tokens"][:4], 12))
        page = build(models)
    gc.freeze()  # or each full collection scans all of torch and Gradio
    yield server.launch(page, "127.0.0.1", None)
    page.close()
    gc.unfreeze()


@pytest.fixture(scope="package")
def browser():
    chromium = find_program(
        os.environ.get("CHROMIUM"), "chromium", "chromium-browser", "google-chrome"
    )
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)


@pytest.fixture(scope="package")
def page_errors():
    """Script errors and requests to other hosts, either of which fails the test in progress."""
    return []


@pytest.fixture(scope="package")
def load_page(browser, url, page_errors):
    """Load the app as a new visitor, in the shared desktop context or the one given."""
    desktop = browser.new_context(viewport={"width": 1280, "height": 800})

    def check_host(request):
        if not request.url.startswith((url, "data:", "blob:")):
            page_errors.append(request.url)

    def load(tab, context=desktop, query=""):
        page = context.new_page()
        page.set_default_timeout(TIMEOUT_MS)
        page.on("request", check_host)
        page.on("pageerror", lambda error: page_errors.append(str(error)))
        page.goto(f"{url}?tab={tab}{query}")
        page.add_style_tag(content=NO_ANIMATION_CSS)
        page.locator(f"#tab-{tab}").wait_for()
        return page

    return load


@pytest.fixture(scope="package")
def shared_page(load_page):
    return load_page("stories")


@pytest.fixture(scope="package")
def original_html(url):
    components = httpx.get(f"{url}config").json()["components"]
    return [component["props"]["value"] for component in components if component["type"] == "html"]


@pytest.fixture
def open_tab(shared_page, original_html, page_errors):
    """Open a tab of the shared page with its panels as new, which is far cheaper than a reload."""

    def open_tab(name):
        shared_page.evaluate(RESET_PANELS_JS, [name, original_html])
        switch_tab(shared_page, name)
        return shared_page

    yield open_tab
    shared_page.unroute_all()
    errors = page_errors.copy()
    page_errors.clear()
    assert not errors
