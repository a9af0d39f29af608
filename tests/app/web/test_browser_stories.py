"""The Stories tab, used as a visitor would use it."""

import math
import re

import pytest
from playwright.sync_api import expect

from lm.stories.model import StoryModel
from tests.app.web.browser_helpers import (
    MARKUP,
    click_button,
    delay_replies,
    generate_expected_story,
    get_main_input,
    get_status,
    select_choice,
    select_infinite_stories,
    select_shipped_story_models,
    set_sampling,
    wait_for_idle,
    wait_until,
)

pytestmark = pytest.mark.slow


def get_accent_colour(element):
    return element.evaluate("x => getComputedStyle(x).getPropertyValue('--accent')")


def test_story_text_and_finish_reason(open_tab, models, monkeypatch):
    page = open_tab("stories")
    panel = select_shipped_story_models(page)
    set_sampling(panel, 3, seed="7")
    get_main_input(panel).fill(prompt := f"{MARKUP} Once upon a")
    click_button(panel, "Write")
    for side, name in enumerate(("stories-random", "stories-trained")):
        card = page.locator(f"#stories-{side}")
        expect(card.locator("footer")).to_have_text("seed 7 · cut short at 3 tokens")
        story = generate_expected_story(models[name].model, prompt, 3, 7)
        assert card.locator(".story").text_content() == prompt + story
        expect(card).to_contain_text(f"{models[name].run.record.validation['bits_per_byte']:.3f}")

    tokenizer = models["stories-random"].model.tokenizer
    endings = {' "Bye!"': "the end", " big": "cut short by the model's end-of-text token"}
    for text, ending in endings.items():
        tokens = [*tokenizer.encode(text), tokenizer.end]
        monkeypatch.setattr(
            "lm.stories.generation.BatchGenerator.generate_tokens", lambda *_, ids=tokens: iter(ids)
        )
        click_button(panel, "Write")
        expect(page.locator("#stories-0 footer")).to_have_text(f"seed 7 · {ending}")

    set_sampling(panel, 1, seed="7")
    monkeypatch.undo()
    click_button(panel, "Write")
    expect(page.locator("#stories-0 footer")).to_have_text(re.compile(r"at 1 token\s*$"))

    set_sampling(panel, 3, seed="many")
    click_button(panel, "Write")
    expect(get_status(panel)).to_contain_text("The seed must be a whole number")
    expect(panel.locator("#stories-0 .card")).to_have_count(0)


def test_new_prompt_replaces_stream(open_tab, monkeypatch):
    page = open_tab("stories")
    panel, active_prompts = select_infinite_stories(page, monkeypatch)
    click_button(panel, "the park")
    expect(page.locator("#stories-0 .story")).to_contain_text("park. word0 word1 word2")
    with delay_replies(page, "stories-left", 1):
        get_main_input(panel).fill("The second prompt")
        get_main_input(panel).press("Enter")
        get_main_input(panel).press_sequentially(" and half a thi")
        expect(get_status(panel)).to_have_text("Working…")
    for side in (0, 1):
        expect(page.locator(f"#stories-{side} .story")).to_contain_text("The second prompt word0")
    wait_until(page, lambda: active_prompts == ["The second prompt"] * 2)

    click_button(panel, "Stop")
    footers = panel.locator(".card:has(.story:not(.tokens)) footer")
    expect(footers).to_have_text([re.compile(r"seed \d+ ·\s+you stopped it")] * 2)
    assert len(set(footers.all_inner_texts())) == 1
    wait_until(page, lambda: not active_prompts)


def test_change_model_and_stop_mid_stream(open_tab, monkeypatch):
    page = open_tab("stories")
    panel, active_prompts = select_infinite_stories(page, monkeypatch)
    click_button(panel, "Write")
    expect(page.locator("#stories-0 .story")).to_contain_text("word1")
    with delay_replies(page, "stories-left", 1):
        select_choice(panel, "Left model", "stories-trained")
        click_button(panel, "Stop")
    expect(page.locator("#stories-0 .name")).to_have_text("stories-trained")
    expect(page.locator("#stories-0 h3")).to_contain_text("Fully trained")
    expect(page.locator("#stories-0 footer")).to_contain_text("you stopped it")
    wait_until(page, lambda: not active_prompts)


def test_connection_loss_message(open_tab):
    page = open_tab("stories")
    panel = select_shipped_story_models(page)
    set_sampling(panel, 2)

    def abort_after_first_reply(route):
        events = route.fetch().text().split("\n\n")
        first = next(event for event in events if event.startswith("event: generating"))
        route.fulfill(body=f"{first}\n\n", content_type="text/event-stream")

    page.route("**/call/stories-left/*", abort_after_first_reply, times=1)
    click_button(panel, "Write")
    expect(page.locator("#stories-0 footer")).to_contain_text("stopped: the connection")
    click_button(panel, "Try again")
    expect(page.locator("#stories-0 footer")).to_contain_text("at 2 tokens")


def test_left_story_unchanged_by_double_click_or_right_model(open_tab, monkeypatch):
    page = open_tab("stories")
    panel = select_shipped_story_models(page)
    set_sampling(panel, 8)
    seeds, stream = [], StoryModel.stream

    def record_seed(*args, **kwargs):
        seeds.append(kwargs["seed"])
        return stream(*args, **kwargs)

    monkeypatch.setattr(StoryModel, "stream", record_seed)
    with delay_replies(page, "stories-left", 1):
        panel.get_by_role("button", name="Write").dblclick()
        get_main_input(panel).press("Enter")
    left = wait_for_idle(panel).locator("#stories-0 .story").inner_text()
    select_choice(panel, "Right model", "tiny")
    expect(page.locator("#stories-1 .name")).to_have_text("tiny")
    assert wait_for_idle(panel).locator("#stories-0 .story").inner_text() == left
    assert seeds == seeds[:1] * 3


def test_user_and_shipped_story_models(open_tab, models):
    page = open_tab("stories")
    panel = wait_for_idle(page.locator("#stories"))
    expect(page.locator("#stories-0 .name")).to_have_text("tiny")
    expect(panel.get_by_role("note")).to_contain_text("different texts, so their scores cannot")
    expect(page.locator("#stories-curves figure")).to_have_count(2)
    scores = panel.locator(".story-pair .recorded-score")
    expect(scores).to_have_count(2)
    expect(scores.locator("visible=true")).to_have_count(0)

    expect(page.locator("#stories-intro")).to_contain_text("the right is fully trained")
    select_choice(panel, "Right model", "stories-random")
    expect(page.locator("#stories-intro")).to_contain_text("the right has a frozen random body")
    expect(panel.locator(".differences")).to_contain_text("width (16 and 1,024)")
    expect(wait_for_idle(panel).locator("#stories-1 .name")).to_have_text("stories-random")
    cards = [get_accent_colour(page.locator(f"#stories-{side} .card")) for side in (0, 1)]
    assert cards[0] != cards[1]
    for drawn in (".legend span", ".curve", ".card:has(.tokens)"):
        assert [get_accent_colour(element) for element in panel.locator(drawn).all()] == cards

    select_choice(panel, "Left model", "stories-trained")
    expect(panel.get_by_role("note")).to_have_count(0)
    expect(scores.locator("visible=true")).to_have_count(2)
    expect(page.locator("#stories-curves figure")).to_have_count(1)
    expect(panel.locator(".differences")).to_contain_text("stories-trained and stories-random diff")
    expect(page.locator("#stories-intro")).to_contain_text("the left is fully trained")
    for difference in ("layers (4 and 2)", "(dense and block-structured)", "tokens read", "scales"):
        expect(panel.locator(".differences")).to_contain_text(difference)
    expect(page.locator("#stories-curves")).to_contain_text(re.compile(r"bigram \d"))

    panel.get_by_text("What surprises them").click()
    panel.locator("[name=text]").fill(text := f"Zoë's 🐈 {MARKUP}.\nOnce upon a")
    click_button(panel, "Inspect")
    expect(panel.locator(".tokens")).to_have_text([text.replace("\n", "↵\n")] * 2)
    expect(panel.locator(".surprisal-key").first).to_contain_text("100% 10% 1% 0.1% 0.01%")
    bits = -models["stories-trained"].model.score("", text).logprob / math.log(2)
    shown = page.locator("#stories-surprisal-0 header b").first.inner_text()
    assert float(shown) == pytest.approx(bits, abs=0.06)
    expect(page.locator("#stories-surprisal-0 .bar-chart span")).to_have_count(6)

    select_choice(panel, "Left model", "stories-no-body")
    differences = panel.locator(".differences")
    expect(differences).to_contain_text("a head that repeats names (no and yes)")
    expect(differences).not_to_contain_text(re.compile("Both were given|MLP width"))


def test_trailing_prompt_space_stripped(open_tab):
    panel = select_shipped_story_models(open_tab("stories"))
    set_sampling(panel, 2)
    panel.get_by_label("Temperature").fill("0")
    get_main_input(panel).fill("Once upon a time ")
    click_button(panel, "Write")
    expect(panel.locator(".pair .story")).to_have_text(["Once upon a time, there"] * 2)
