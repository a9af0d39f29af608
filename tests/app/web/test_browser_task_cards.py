"""Task cards are complete and accurate, and a panel's text follows the selected models' sizes."""

import re
import shlex

import numpy as np
import pytest
from playwright.sync_api import expect

from app import server
from app.cli import main
from app.page import build
from app.registry import load_registry
from tests.app.web.browser_helpers import (
    click_button,
    get_main_input,
    select_choice,
    submit_problem,
    switch_tab,
    wait_for_idle,
)
from tests.support import train_on_task

pytestmark = pytest.mark.slow
COMPOSITION_MODELS = [
    "composition-random",
    "composition-trained",
    "composition-direct-random",
    "composition-direct-trained",
]


def is_clipped(locator):
    return locator.evaluate("x => x.scrollWidth > x.clientWidth || x.scrollHeight > x.clientHeight")


def test_composition_formats_share_first_screen(open_tab, models):
    page = open_tab("composition")
    panel = wait_for_idle(page.locator("#composition"))
    page.evaluate("scrollTo(0, 0)")
    problem = get_main_input(panel).input_value()
    answers = [models[name].model.solve(problem) for name in COMPOSITION_MODELS]
    expect(panel.locator(".name")).to_have_text(COMPOSITION_MODELS)
    expect(panel.locator(".answer")).to_have_text(answers)
    expect(panel.locator(".verdict")).to_contain_text(["✓ right"] * 2 + ["✗ wrong"] * 2)
    expect(panel.locator(".training-note")).to_have_text(["Kept out of training."] * 4)
    expect(panel.locator(".failure-note")).to_contain_text(["without the steps"] * 2)

    cards = [page.locator(f"#composition-{index}").bounding_box() for index in range(4)]
    assert len({card["y"] for card in cards}) == 1
    assert cards[0]["y"] + cards[0]["height"] <= 720
    for index, card in enumerate(cards):
        steps = page.locator(f"#composition-details-{index}").bounding_box()
        assert steps["x"] == card["x"]
        assert steps["y"] > card["y"]
    true_strings = page.locator("#composition-details-0 td:nth-child(2)").all_text_contents()
    expect(page.locator("#composition-details-2 td:nth-child(3)")).to_have_text(true_strings)
    for menu in panel.locator("[data-function]").all():
        expect(menu).to_have_css("appearance", "auto")
        assert menu.bounding_box()["y"] == get_main_input(panel).bounding_box()["y"]

    click_button(panel, "seen in training")
    expect(panel.locator(".training-note")).to_contain_text(["included this combination"] * 4)
    expect(panel.locator(".failure-note")).to_have_count(0)
    click_button(panel, "out of order")
    expect(panel.locator(".failure-note")).to_contain_text(["out of order"] * 4)
    expect(page.locator("#pair .section")).to_contain_text("can be learned directly, because")


def test_long_sum_on_card_and_not_restarted_by_map(open_tab):
    page = open_tab("addition")
    panel = wait_for_idle(page.locator("#addition"))
    submit_problem(panel, "12345678901 + 99")
    expect(page.locator("#addition-0 .problem")).to_have_text("12345678901 + 99")
    expect(page.locator("#addition-0 .long-answer")).to_have_text(re.compile(r"1\s*2345679000"))

    solve_requests = []
    wait_for_idle(panel)
    page.route("**/call/addition-solve", lambda route: solve_requests.append(route))
    panel.get_by_text("Where attention looks").click()
    panel.get_by_role("combobox", name="Head").first.select_option("1.1")
    expect(wait_for_idle(panel).locator(".attention")).to_have_count(2)
    assert not solve_requests


def test_long_needle_question_and_command(open_tab, capsys):
    panel = wait_for_idle(open_tab("recall").locator("#needle"))
    problem = " ".join(f"{marker}:{marker + 90}" for marker in range(1, 31)) + " ? 17"
    submit_problem(panel, problem)
    expect(panel.locator(".problem")).to_have_text([problem] * 2)
    assert not is_clipped(panel.locator(".problem").first)

    command = shlex.split(panel.locator(".solve-commands code").first.inner_text())
    assert command == ["randombody", "solve", "needle-random", problem]
    capsys.readouterr()
    main(command[1:])
    assert capsys.readouterr().out.strip() == panel.locator(".answer").first.inner_text() == "107"


def test_khop_card_explains_wrong_verdict_on_true_letter(open_tab, models):
    model = models["khop-random"].model
    problems = model.task.sample(np.random.default_rng(0), 24)
    problem = next(miss.problem for miss in model.misses(problems) if miss.answer == miss.truth)
    prompt = model.task.parse(problem)
    labels = list(zip(model.attempt(prompt).tokens, model.task.solve(prompt), strict=True))
    scored = [pair for pair in labels[1:-1] if pair[1] != model.task.none] + labels[-1:]
    error_count = sum(actual != expected for actual, expected in scored)

    page = open_tab("khop")
    submit_problem(wait_for_idle(page.locator("#khop")), problem)
    expect(page.locator("#khop .verdict")).to_contain_text(["✗ wrong", "✓ right"])
    expect(page.locator("#khop-0 .failure-note")).to_contain_text(
        f"answers at every position, and got {error_count} of those {len(scored)} wrong"
    )


def test_panels_follow_user_task_sizes_without_shipped_models(browser, tmp_path):
    sizes = {
        "mod97": ("modular", "modulus=97"),
        "mod53": ("modular", "modulus=53"),
        "sums": ("addition", "digits=3"),
        "needle": ("needle", "markers=4 values=9"),
        "hops": ("khop", "letters=3 length=8 most_hops=1"),
        "steps": ("composition", "slots=bpb functions=2 length=4 seen=9"),
    }
    for name, (task, settings) in sizes.items():
        train_on_task(tmp_path / name, task=task, set=tuple(settings.split()), steps=1)
    models = load_registry([str(tmp_path / name) for name in sizes])
    blocks = build({name: models[name] for name in sizes}, training=False)
    page = browser.new_page(viewport={"width": 1280, "height": 720})
    try:
        page.goto(f"{server.launch(blocks, '127.0.0.1', None)}?tab=recall")
        modular = wait_for_idle(page.locator("#modular"))
        expect(modular.locator(".section")).to_contain_text("dividing by 97 or 53.")
        expect(modular.locator(".answer")).to_have_count(2)
        select_choice(modular, "Right model", "mod97")
        expect(modular.locator(".section")).to_contain_text("dividing by 97.")

        for tab, name, expected_text in [
            ("recall", "needle", "a value (1 to 9)"),
            ("addition", "addition", "up to 3 digits"),
            ("khop", "khop", "up to 8 letters"),
            ("composition", "composition-bpb-2-4-0", "9 of the 27 combinations"),
        ]:
            switch_tab(page, tab)
            panel = wait_for_idle(page.locator(f"#{name}"))
            expect(panel).to_contain_text(expected_text)
            expect(panel.locator(".answer")).to_have_count(1)
            for button in panel.locator("[data-fill]").all():
                models[panel.locator(".name").inner_text()].task.parse(
                    button.get_attribute("data-fill")
                )
        expect(page.locator("#addition")).not_to_contain_text("1,000")
    finally:
        page.close()
        blocks.close()
