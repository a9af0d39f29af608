"""The page as a whole: its address, its results, and its layout on a phone."""

import re

import pytest
from playwright.sync_api import expect

from app.page import TABS
from randombody.catalog import RESULTS_DIR
from randombody.experiments import report
from randombody.experiments.jobs import Scale
from tests.app.web.browser_helpers import (
    click_button,
    get_main_input,
    select_choice,
    select_shipped_story_models,
    submit_problem,
    switch_tab,
    wait_for_idle,
)

pytestmark = pytest.mark.slow
PHONE = {"viewport": {"width": 360, "height": 640}, "has_touch": True, "is_mobile": True}
MAX_WORDS = 200  # for each pair in a tab's first panel, before anything is opened
FIND_CLIPPED_JS = """() => [...document.querySelectorAll("request-panel *")]
    .filter((x) => !x.matches("svg *, select *, .scrolls *"))
    .filter((x) => x.checkVisibility())
    .filter((x) => x.getBoundingClientRect().right > 360.5 || x.getBoundingClientRect().left < 0)
    .map((x) => x.outerHTML.slice(0, 80))"""
FIND_SMALL_PICTURE_LABELS_JS = """() => [...document.querySelectorAll(".model-picture *")]
    .filter((x) => parseFloat(getComputedStyle(x).fontSize) < 11
        || x.scrollWidth > x.clientWidth + 1)
    .map((x) => x.textContent)"""
FIND_OVERLAPPING_LABELS_JS = """() => [...document.querySelectorAll(".chart > svg, .attention svg")]
    .flatMap((svg) => {
        const labels = [...svg.querySelectorAll("text")].filter((x) => x.getBBox().width);
        const boxes = labels.map((x) => x.getBoundingClientRect());
        const touch = (a, b) => a.left < b.right + 1 && b.left < a.right + 1
            && a.top < b.bottom - 2 && b.top < a.bottom - 2;
        const tooSmall = (box) => box.height && Math.max(box.width, box.height) < 9;
        return labels.filter((_, i) => boxes[i].width
            && (tooSmall(boxes[i]) || boxes.slice(0, i).some((box) => touch(box, boxes[i]))));
    })
    .map((x) => x.textContent)"""


def test_url_stores_tab_and_fields(open_tab, load_page):
    page = open_tab("addition")
    panel = wait_for_idle(page.locator("#addition"))
    submit_problem(panel, "1+2")
    select_choice(panel, "Left model", "addition-trained")
    link = page.url
    submit_problem(panel, "3+4")
    switch_tab(page, "results")
    expect(page).to_have_url(re.compile(r"\?tab=results$"))
    page.go_back()
    expect(get_main_input(panel)).to_be_visible()
    expect(get_main_input(panel)).to_have_value("3+4")
    page.go_back()
    expect(panel.locator(".answer")).to_have_text(["3"] * 2)

    # A link cannot press a button, or choose a model that the page does not offer.
    query = link.partition("?tab=")[2] + "&addition.model-1=gone&addition.score=1"
    page = load_page("addition", query=query.removeprefix("addition"))
    panel = wait_for_idle(page.locator("#addition"))
    expect(get_main_input(panel)).to_have_value("1+2")
    expect(panel.locator(".name")).to_have_text(["addition-trained"] * 2)
    expect(panel.locator(".answer")).to_have_text(["3"] * 2)
    page.close()


def test_results_overview_and_retry(open_tab):
    page = open_tab("results")
    panel = wait_for_idle(page.locator("#results"))
    findings = report.load_findings(RESULTS_DIR, Scale())
    expect(panel.locator(".findings button")).to_have_count(len(findings))
    links = panel.get_by_role("link").evaluate_all("links => links.map((x) => x.href)")
    assert links == list(
        dict.fromkeys(f.paper.link for f in findings if report.count_verdicts([f]))
    )
    expect(panel.locator(".findings").last).to_contain_text("Our own questions")

    page.route("**/call/results-show", lambda route: route.abort(), times=1)
    click_button(panel, "Memorization")
    expect(page).to_have_url(re.compile("experiment=memorization"))
    click_button(panel, "Try again")
    expect(panel).to_contain_text("4.53% against 80.54%")
    claims = next(finding.claims for finding in findings if finding.name == "memorization")
    expect(panel.locator(".badge")).to_have_text([claim.verdict for claim in claims])
    cells = [cell for claim in claims for row in claim.table.rows for cell in row]
    expect(panel.locator(".claim td")).to_have_text(cells)
    for row, claim, axis in zip(
        panel.locator(".chart-and-claims").all(), claims, ("recalled", "bits per"), strict=True
    ):
        expect(row.locator("figure svg")).to_contain_text(axis)
        expect(row.locator(".rule")).to_have_text(claim.rule)
    label = panel.locator("figure text").first
    light = label.evaluate("x => getComputedStyle(x).fill")
    page.evaluate("document.body.classList.add('dark')")
    expect(label).not_to_have_css("fill", light)

    select_choice(panel, "Experiment", "tasks")  # several claims share its first chart
    panel.locator(".claim", has_text="LSTM solves").first.scroll_into_view_if_needed()
    expect(panel.locator("figure").first).to_be_in_viewport(ratio=0.9)
    page.evaluate("document.body.classList.remove('dark')")
    select_choice(panel, "Experiment", "composition")
    expect(panel.locator(".rule").first).to_contain_text("90% of its training problems")


def assert_answers_in_viewport(page, tab):
    """Without a click or a scroll, it has one sentence, the input, and each model's answer."""
    panel = wait_for_idle(page.locator(f"#tab-{tab} request-panel").first)
    page.evaluate("scrollTo(0, 0)")
    sentence = panel.locator(".section > :last-child").first
    assert sentence.inner_text().count(".") == 1, tab
    pair_count = 2 if tab == "composition" else 1  # step by step, and direct
    answer_selector = ".answer, .story b, .bar-chart"
    cards = panel.locator(".pair .card", has=page.locator(answer_selector)).all()
    assert len(cards) == 2 * pair_count, tab
    if page.viewport_size == PHONE["viewport"]:  # the pairs are stacked
        cards = cards[:2]
    answers = [card.locator(answer_selector).first for card in cards]
    for element in (sentence, panel.locator(".main-input, select").first, *answers):
        expect(element).to_be_in_viewport(ratio=0.99)
    assert any("frozen" in card.inner_text().lower() for card in cards), tab
    assert len(re.findall("[A-Za-z]{2,}", panel.inner_text())) < MAX_WORDS * pair_count, tab


def test_initial_viewport_shows_answers(open_tab):
    for tab in TABS:
        assert_answers_in_viewport(open_tab(tab), tab)
    pictures = wait_for_idle(open_tab("dyck").locator("#dyck")).locator(".model-picture")
    expect(pictures.first.locator("b")).to_have_text(["learned", "❄ frozen", "learned"])
    expect(pictures.last.locator("b")).to_have_text(["learned"] * 3)


def test_mobile_layout(browser, load_page, page_errors):
    page = load_page("stories", browser.new_context(**PHONE))
    for tab in TABS:
        switch_tab(page, tab)
        expect(page).to_have_url(re.compile(f"tab={tab}(&|$)"))
        assert_answers_in_viewport(page, tab)
        for panel in page.locator(f"#tab-{tab} request-panel:not(request-panel *)").all():
            panel.locator("details").evaluate_all("all => all.forEach((x) => x.open = true)")
            wait_for_idle(panel)
        assert page.evaluate(FIND_CLIPPED_JS) == [], tab
        assert page.evaluate(FIND_OVERLAPPING_LABELS_JS) == [], tab
        assert page.evaluate(FIND_SMALL_PICTURE_LABELS_JS) == [], tab

    switch_tab(page, "stories")
    panel = select_shipped_story_models(page)
    panel.get_by_label("Layer 2, head 4").first.tap()
    expect(page.locator("#stories-0 .heads-off")).to_be_in_viewport(ratio=1)
    wait_for_idle(panel).locator(".tokens span").nth(3).tap()
    expect(page.get_by_role("tooltip")).to_have_text(re.compile(r"^[\w .]+% likely$"))

    switch_tab(page, "composition")
    panel = page.locator("#composition")
    panel.get_by_role("button", name="seen in training").tap()
    expect(page.locator("#composition-0 .training-note")).to_contain_text("Training included")
    expect(page.locator("#composition-0 .verdict")).to_be_in_viewport(ratio=1)
    for _ in ("close", "open"):
        panel.get_by_text("What these functions do").tap()
    expect(panel.locator(".function-tables")).to_be_in_viewport(ratio=0.99)
    page.context.close()
    assert not page_errors
