"""Playwright actions that the browser tests share."""

import itertools
import os
import shutil
import time
from contextlib import contextmanager
from dataclasses import asdict

import pytest
from playwright.sync_api import expect

from app.page import TABS
from lm.stories.model import StoryModel
from lm.stories.sampling import PAGE_SAMPLER

MARKUP = '<img src=x onerror="document.title=1"> {{7*7}} ${7*7} &amp;'


def find_program(*names):
    """Return the path of the first that is installed. With none, skip the test, or fail on CI."""
    for name in names:
        if name and (path := shutil.which(name)):
            return path
    abort_test = pytest.fail if os.environ.get("CI") else pytest.skip
    return abort_test(f"none of these is on PATH: {', '.join(filter(None, names))}")


def click_button(parent, label):
    parent.get_by_role("button", name=label, exact=True).locator("visible=true").first.click()


def open_model_choices(panel):
    panel.locator("details.switches").evaluate_all("all => all.forEach((x) => x.open = true)")


def select_choice(parent, label, option):
    if label.endswith("model"):
        open_model_choices(parent)
    parent.get_by_role("combobox", name=label).first.select_option(option)


def get_main_input(panel):
    return panel.locator(".main-input").first


def get_status(panel):
    return panel.get_by_role("status").first


def submit_problem(panel, problem):
    get_main_input(panel).fill(problem)
    click_button(panel, "Solve")


def switch_tab(page, name):
    """Click the tab in the row of tabs or, on a narrow screen, in the overflow menu."""
    title = TABS[name][0]
    tab = page.get_by_role("tab", name=title, exact=True)
    if tab.is_visible():
        tab.click()
    else:
        page.locator(".overflow-menu > button").click()
        page.locator(".overflow-dropdown").get_by_text(title, exact=True).click()
    page.locator(f"#tab-{name}").wait_for()


def wait_for_idle(panel):
    """Return the panel once it has had a reply and has no request in flight."""
    expect(panel.locator("[data-state=done]").first).to_be_attached()
    expect(panel.locator("[aria-busy=true]")).to_have_count(0)
    return panel


def wait_until(page, condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        page.wait_for_timeout(50)


@contextmanager
def delay_replies(page, endpoint, count):
    """Hold back this many replies, and release them afterwards, the newest first."""
    pending, pattern = [], f"**/gradio_api/call/{endpoint}/*"
    page.route(pattern, lambda route: pending.append(route))
    yield
    wait_until(page, lambda: len(pending) == count)
    for route in reversed(pending):
        with page.expect_response(route.request.url):
            route.continue_()
    page.unroute(pattern)


def mock_infinite_stories(monkeypatch):
    """Make every story model count for ever. Return a live list of the prompts in progress."""
    active_prompts = []

    def stream_forever(_, prompt, **__):
        active_prompts.append(prompt)
        try:
            for number in itertools.count():
                time.sleep(0.1)
                yield f" word{number}"
        finally:
            active_prompts.remove(prompt)

    monkeypatch.setattr(StoryModel, "stream", stream_forever)
    return active_prompts


def select_shipped_story_models(page):
    panel = page.locator("#stories")
    select_choice(panel, "Left model", "stories-random")
    return wait_for_idle(panel)


def select_infinite_stories(page, monkeypatch):
    """Return the panel, after its opening stories, and the prompts of the endless ones to come."""
    return select_shipped_story_models(page), mock_infinite_stories(monkeypatch)


def set_sampling(panel, max_tokens, seed=""):
    panel.locator("details").first.evaluate("details => details.open = true")
    panel.get_by_label("Maximum tokens").fill(str(max_tokens))
    panel.get_by_label("Seed").fill(seed)


def generate_expected_story(model, prompt, max_tokens, seed):
    """Return the continuation under the page's default settings, without the app."""
    settings = asdict(PAGE_SAMPLER)
    return "".join(model.stream(prompt, max_tokens=max_tokens, seed=seed, **settings))
