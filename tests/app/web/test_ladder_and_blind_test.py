"""The Stories tab's ladder and its blind test, in a browser."""

import re

import pytest
from playwright.sync_api import expect

from app.components import blind_test
from app.components.ladder import LADDER
from app.tabs import stories
from tests.app.web.browser_helpers import (
    click_button,
    generate_expected_story,
    get_main_input,
    mock_infinite_stories,
    wait_for_idle,
    wait_until,
)


def test_blind_test_side_distribution(monkeypatch):
    monkeypatch.setattr(blind_test, "get_choice", lambda _, name: name)
    monkeypatch.setattr(blind_test, "render", lambda _, cards, **__: cards[0][0])
    make_empty_stream = type("Story", (list,), {"finish_reason": "stop"})
    monkeypatch.setattr(blind_test.generation, "start_story", lambda *_, **__: make_empty_stream())
    firsts = [blind_test.render_round({}, seed)["blind"] for seed in range(400)]
    assert 160 < firsts.count("stories-random") < 240


@pytest.mark.slow
def test_default_story_models(models, monkeypatch):
    shown = {}
    monkeypatch.setattr(stories.Panel, "__init__", lambda *_, **__: None)
    monkeypatch.setattr(stories.Panel, "add_to_page", lambda *_, **context: shown.update(context))
    monkeypatch.setattr(stories.generation, "add_generate_endpoint", lambda _: None)
    stories.build({name: entry for name, entry in models.items() if entry.is_shipped})
    assert shown["defaults"] == ["stories-random", "stories-trained"]


@pytest.mark.slow
def test_ladder_streams_five_models(open_tab, models, monkeypatch):
    page = open_tab("stories")
    panel = wait_for_idle(page.locator("#stories"))
    expect(panel.locator(".ladder .card")).to_have_count(0)
    panel.locator("details").first.evaluate("details => details.open = true")
    panel.get_by_label("Maximum tokens").fill("4")
    panel.get_by_label("Seed").fill("3")
    get_main_input(panel).fill(prompt := "<i>Tom</i> had a")
    click_button(panel, "Write")
    panel.get_by_text("Compare five models").click()
    for index, name in enumerate(LADDER):
        card, entry = page.locator(f"#stories-ladder-{index}"), models[name]
        expect(card.locator("footer")).to_contain_text("seed 3 · cut short")
        story = generate_expected_story(entry.model, prompt, 4, 3)
        assert card.locator(".story").text_content() == prompt + story
        expect(card).to_contain_text(f"{entry.run.record.validation['bits_per_byte']:.3f}")
        has_tables = "tables" in card.locator(".model-picture").text_content()
        assert has_tables == (name == "stories-tables")
    expect(page).to_have_url(re.compile("stories.ladder=open"))
    expect(panel.locator(".story-pair + * .differences")).to_have_count(1)  # beside the pair

    wait_for_idle(panel)
    active_prompts = mock_infinite_stories(monkeypatch)
    click_button(panel, "Write")
    expect(page.locator("#stories-ladder-3 .story")).to_contain_text("word0")
    expect(panel.get_by_role("button", name="Stop")).to_be_in_viewport(ratio=1)
    click_button(panel, "Stop")
    wait_until(page, lambda: not active_prompts)


@pytest.mark.slow
def test_blind_test_reveal_and_score(open_tab, models, monkeypatch):
    monkeypatch.setattr(blind_test, "MAX_TOKENS", 6)
    panel = wait_for_idle(open_tab("stories").locator("#stories"))
    cards, score = panel.locator("[data-blind-round] .card"), panel.locator("[data-blind-score]")
    for body, verdict in (("random", "✓ Right. Your score: 1 of 1."), ("trained", "1 of 2.")):
        click_button(panel, "New pair of stories")
        expect(cards.get_by_role("button")).to_have_count(2)
        assert not re.search("stories-|trained", "".join(cards.all_inner_texts()))
        chosen = cards.filter(has=panel.page.locator(f"[data-guess={body}]"))
        chosen.get_by_role("button").dblclick()
        expect(score).to_contain_text(verdict)
        expect(score).to_be_in_viewport(ratio=1)
        expect(cards.get_by_role("button")).to_have_count(0)
        name, seed = chosen.locator(".revealed small").inner_text().split(", seed ")
        prompt, story = (chosen.locator(f".story {tag}").text_content() for tag in ("b", "span"))
        assert name == f"stories-{body}"
        assert story == generate_expected_story(models[name].model, prompt, 6, int(seed))
        expect(chosen.locator("footer")).to_have_text("cut short at 6 tokens")
