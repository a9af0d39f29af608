"""The Stories tab's settings, URL and streaming updates, and exceptions in a view."""

import re
import shlex
from dataclasses import asdict
from urllib.parse import parse_qs, urlsplit

import pytest
from playwright.sync_api import expect

from app import cli, server
from app.page import build
from app.tabs.stories import EXAMPLE_PROMPTS, SLIDERS
from lm.stories.model import StoryModel
from lm.stories.sampling import PAGE_SAMPLER
from tests.app.web.browser_helpers import (
    click_button,
    generate_expected_story,
    get_main_input,
    get_status,
    select_infinite_stories,
    select_shipped_story_models,
    set_sampling,
    wait_for_idle,
    wait_until,
)

pytestmark = pytest.mark.slow
PAIR_STORIES = ".story-pair .story"


def test_default_settings_and_repeat_command(open_tab, capsys):
    panel = select_shipped_story_models(open_tab("stories"))
    summary = panel.locator(".sampling summary")
    for name, value in asdict(PAGE_SAMPLER).items():
        assert float(panel.locator(f"[name={name}]").input_value()) == value
        expect(summary.locator(f"[data-value-of={name}]")).to_have_text(f"{value:g}")

    set_sampling(panel, 10)
    panel.get_by_label("Presence penalty").fill("1.9")
    panel.get_by_label("Min-p").fill("0.02")
    expect(summary).to_contain_text("presence penalty 1.9")
    get_main_input(panel).fill('-Tom\'s "dog" saw $HOME; the dog')
    click_button(panel, "Write")
    card = panel.locator("#stories-1")
    expect(card.locator("footer")).to_contain_text("at 10 tokens")
    card.get_by_text("Command to repeat it").click()
    program, *argv = shlex.split(card.locator("code").inner_text())
    assert program == "randombody"
    assert {"--presence-penalty=1.9", "--min-p=0.02"} <= set(argv)
    capsys.readouterr()
    cli.main(argv)
    assert capsys.readouterr().out == card.locator(".story").text_content() + "\n"


def test_url_restores_stories(open_tab, load_page):
    page = open_tab("stories")
    panel = select_shipped_story_models(page)
    click_button(panel, "the park")
    expected = wait_for_idle(panel).locator(PAIR_STORIES).all_text_contents()
    query = urlsplit(page.url).query
    (seed,) = parse_qs(query)["stories.random-seed"]
    click_button(panel, "Write")
    expect(page.locator("#stories-0 footer")).not_to_contain_text(f"seed {seed} ")
    page.go_back()
    expect(page.locator("#stories-0 footer")).to_contain_text(f"seed {seed} ")
    assert wait_for_idle(panel).locator(PAIR_STORIES).all_text_contents() == expected

    page = load_page("stories", query=query.removeprefix("tab=stories"))
    panel = wait_for_idle(page.locator("#stories"))
    assert panel.locator(PAIR_STORIES).all_text_contents() == expected
    page.close()


def test_streaming_preserves_focus_and_scroll(open_tab, monkeypatch):
    page = open_tab("stories")
    panel, active_prompts = select_infinite_stories(page, monkeypatch)
    click_button(panel, "Write")
    story, summary = page.locator("#stories-0 .story"), page.locator("#stories-0 summary")
    expect(story).to_contain_text("word0")
    summary.press("Enter")
    expect(story).to_contain_text("word3")
    scroll_offset = page.evaluate("scrollTo(0, 90), scrollY")
    word_count = story.inner_text().count("word")
    expect(story).to_contain_text(f"word{word_count + 2}")
    expect(summary).to_be_focused()
    expect(page.locator("#stories-0 code")).to_be_visible()
    assert page.evaluate("scrollY") == scroll_offset == 90

    panel.get_by_role("button", name="Write").press("Tab")
    expect(panel.get_by_role("button", name="Stop")).to_be_focused()
    page.keyboard.press("Enter")
    wait_until(page, lambda: not active_prompts)


def test_long_story_not_clipped_on_phone(open_tab, monkeypatch):
    page = open_tab("stories")
    panel = wait_for_idle(page.locator("#stories"))
    make_stream = type("Story", (list,), {"finish_reason": "stop"})
    monkeypatch.setattr(StoryModel, "stream", lambda *_, **__: make_stream([" Tom ran." * 150]))
    desktop_size = page.viewport_size
    page.set_viewport_size({"width": 360, "height": 640})
    try:
        click_button(panel, "Write")
        expect(panel.locator(".story-pair footer")).to_contain_text(["the end"] * 2)
        for card in panel.locator(".story-pair .card").all():
            text, footer = (card.locator(x).bounding_box() for x in (".story > span", "footer"))
            assert text["height"] > 640
            assert text["y"] + text["height"] <= footer["y"]
    finally:
        page.set_viewport_size(desktop_size)


def test_view_exception_reported_without_path(open_tab, models, monkeypatch, caplog):
    def read_missing_file(*_):
        raise FileNotFoundError("/private/directory/table.csv")

    monkeypatch.setattr(type(models["lora"].task), "parse", read_missing_file)
    page = open_tab("yours")
    panel = page.locator("#tab-yours request-panel").first
    expect(get_status(panel)).to_contain_text("read_missing_file raised FileNotFoundError.")
    assert not re.search("busy|/private|\\.py", panel.inner_text())
    assert "/private/directory/table.csv" in caplog.text
    monkeypatch.undo()
    click_button(panel, "Try again")
    expect(panel.locator(".pair .answer").first).to_be_visible()


def test_exception_mid_stream(open_tab, monkeypatch):
    page = open_tab("stories")
    panel = wait_for_idle(page.locator("#stories"))
    monkeypatch.setattr(StoryModel, "stream", lambda *_, **__: (1 / 0 for _ in "a"))
    click_button(panel, "Write")
    expect(get_status(panel)).to_contain_text("raised ZeroDivisionError")
    expect(panel.locator(".story-pair footer")).to_contain_text(["stopped by an error"] * 2)


def test_single_user_story_model(browser, models, monkeypatch):
    monkeypatch.setitem(SLIDERS, "max_tokens", (*SLIDERS["max_tokens"][:4], 8))
    app = build({"tiny": models["tiny"]}, training=False)
    page = browser.new_page()
    try:
        page.goto(server.launch(app, "127.0.0.1", None))
        panel = wait_for_idle(page.locator("#stories"))
        prompt = EXAMPLE_PROMPTS["a fox"]
        story = generate_expected_story(models["tiny"].model, prompt, 8, 0)
        assert panel.locator(PAIR_STORIES).all_text_contents() == [prompt + story]
        expect(panel.locator(".story-command code")).to_contain_text("generate RUN_DIRECTORY")
        expect(panel.locator(".recorded-score")).to_be_visible()
        expect(panel.locator(".tokens")).to_have_count(1)
        expect(get_status(panel)).to_be_empty()
        expect(panel).not_to_contain_text(re.compile("five models|Which is frozen|Two models"))
    finally:
        page.close()
        app.close(verbose=False)
