"""The tabs of the algorithmic tasks, used as a visitor would use them."""

import re
import time

import pytest
from playwright.sync_api import expect

from app.tabs.stories import EXAMPLE_PROMPTS
from synthetic.parsing import MAX_PROBLEM_CHARS
from synthetic.tasks.long_addition import SUM_ZERO
from tests.app.web.browser_helpers import (
    MARKUP,
    click_button,
    delay_replies,
    generate_expected_story,
    get_main_input,
    get_status,
    open_model_choices,
    select_choice,
    select_shipped_story_models,
    set_sampling,
    submit_problem,
    wait_for_idle,
    wait_until,
)

pytestmark = pytest.mark.slow


def test_late_replies_preserve_composition_menus(open_tab, models):
    page = open_tab("composition")
    panel = wait_for_idle(page.locator("#composition"))
    submit_problem(panel, "id id id id id : 381904")
    expect(panel.locator(".problem")).to_have_text(["id id id id id : 381904"] * 4)
    with delay_replies(page, "composition-solve", 5):
        for slot, number in zip("abcde", "13241", strict=True):
            select_choice(panel, f"Slot {slot}", slot + number)
    expect(get_main_input(wait_for_idle(panel))).to_have_value(problem := "a1 b3 c2 d4 e1 : 381904")
    expect(panel.locator(".problem")).to_have_text([problem] * 4)
    expect(panel.locator("[data-function] :checked")).to_have_text(["a1", "b3", "c2", "d4", "e1"])
    expect(panel.locator(".used th")).to_contain_text(["a1", "b3", "c2", "d4", "e1"])
    expect(panel.locator(".function-tables tr").first).to_have_text("digit0123456789")
    expect(page.locator("#composition-details-0 .start")).to_contain_text("381904")
    expect(page.locator("#composition-details-0 td.right")).to_have_count(5)
    direct = models["composition-direct-trained"].model.solve(problem)
    expect(page.locator("#composition-3 .answer")).to_have_text(direct)

    submit_problem(panel, "2 0 4 1 3 : 381904")
    expect(panel.locator(".problem")).to_have_text(["a2 id c4 d1 e3 : 381904"] * 4)
    expect(panel.locator("[data-function] :checked")).to_have_text(["a2", "id", "c4", "d1", "e3"])
    expect(page.locator("#composition-0 .card")).to_be_in_viewport(ratio=0.99)
    submit_problem(panel, "nonsense")
    expect(get_status(panel)).to_contain_text("Type 5 functions")
    expect(get_status(panel)).to_be_in_viewport()
    expect(panel.locator(".card")).to_have_count(0)  # no earlier "right" is left beside the refusal

    submit_problem(panel, "c2 id a1 d1 e3 : 381904")
    expect(panel.locator("[data-function] :checked")).to_have_text(["c2", "id", "a1", "d1", "e3"])
    panel.get_by_label("Slot a").click()
    page.keyboard.press("Escape")
    get_main_input(panel).click()
    expect(get_main_input(wait_for_idle(panel))).to_have_value("c2 id a1 d1 e3 : 381904")
    expect(panel.locator(".problem")).to_have_text(["c2 id a1 d1 e3 : 381904"] * 4)

    expect(page.locator("#pair-1 .verdict")).to_contain_text("✓ right")
    expect(page.locator("#pair .control")).to_contain_text(re.compile(r"500 pairs\s+\d+ of 125"))


def test_modular_and_needle_discard_stale_replies(open_tab):
    page = open_tab("recall")
    needle, modular = (
        wait_for_idle(page.locator("#needle")),
        wait_for_idle(page.locator("#modular")),
    )
    needle.get_by_text("Where attention looks").click()
    expect(needle.locator("#needle-map-0 .row")).to_have_count(5)
    submit_problem(needle, "3:17 9:101 4:5 20:66 ? 9")
    expect(needle.locator("#needle-map-0 .row")).to_have_count(9)
    expect(needle.locator(".attention h4")).to_have_text(["needle-random", "needle-trained"])
    expect(needle.locator(".answer")).to_have_text(["101"] * 2)

    submit_problem(modular, "150+60")
    expect(modular.locator(".answer")).to_have_text(["11"] * 2)
    get_main_input(modular).fill("1+1")
    expect(get_status(modular)).to_contain_text("Press Solve")
    expect(modular.locator(".card").first).to_have_css("opacity", "0.5")
    expect(modular.locator(".problem")).to_have_text(["150 + 60 mod 199"] * 2)
    click_button(modular, "Solve")
    expect(modular.locator(".answer")).to_have_text(["2"] * 2)
    expect(modular.locator(".card").first).to_have_css("opacity", "1")

    page.route("**/call/modular-solve", lambda route: route.fulfill(status=503), times=1)
    submit_problem(modular, "2+2")
    expect(get_status(modular)).to_contain_text("cannot be reached")
    expect(modular.locator(".card")).to_have_count(0)
    click_button(modular, "Solve")
    expect(modular.locator(".answer")).to_have_text(["4"] * 2)


def test_addition(open_tab):
    page = open_tab("addition")
    panel = wait_for_idle(page.locator("#addition"))
    submit_problem(panel, "99,999 + 1 =")
    expect(panel.locator(".answer")).to_have_text(["100000"] * 2)
    expect(page.locator("#addition-details-0 .total small")).to_have_count(6)
    expect(panel.locator(".recorded-score")).to_contain_text(["2,000 tests of 10 digits"] * 2)
    expect(page.locator("#addition-sizes")).to_contain_text("The left model has 11.4 times")
    panel.get_by_text("Where attention looks").click()
    heads = panel.get_by_role("combobox", name="Head")
    expect(heads.first).to_have_value("1.4")
    get_main_input(panel).fill("5 + 5")
    heads.first.select_option("2.1")
    expect(wait_for_idle(panel).locator(".problem")).to_have_text(["99999+1"] * 2)
    for problem in ("5+5", "8675309421+7"):  # the head changes only when the visitor changes it
        submit_problem(panel, problem)
        expect(panel.locator(".problem")).to_have_text([problem] * 2)
        assert [x.input_value() for x in heads.all()] == ["2.1", "1.4"]

    for length in (1001, 5000):
        submit_problem(panel, "1" * length + "+1")
        expect(get_status(panel)).to_contain_text("at most 1,000 digits each")
    click_button(panel, "random")
    expect(page.locator("#addition-0 .answer")).to_have_text(re.compile(r"^\d{9,11}$"))


def test_long_sum_slots_match_substituted_models(open_tab, monkeypatch):
    monkeypatch.setattr("app.components.scores.NUM_SCORED_PROBLEMS", 20)
    page = open_tab("addition")
    panel = wait_for_idle(page.locator("#addition"))
    panel.get_by_text("Where attention looks").click()
    open_model_choices(panel)
    panel.get_by_label("Layer 1, head 1").first.uncheck()
    expect(page.locator("#addition-0 .heads-off")).to_be_in_viewport()
    click_button(wait_for_idle(panel), "Test on more problems")
    expect(panel.locator(".scores .name").first).to_have_text("addition-random, with 1 head off")

    submit_problem(panel, "12345678901 + 1")
    names = ["long-addition-random", "long-addition-trained"]
    expect(panel.locator("hgroup .name")).to_have_text(names)
    expect(panel.locator(".attention h4")).to_have_text(names)
    expect(
        panel.locator(".scores, .heads-off, .switches :not(:checked)[type=checkbox]")
    ).to_have_count(0)
    expect(panel.locator(".digits-right")).to_have_text(["11 of 11"] * 2)  # with no padding zero
    assert "".join(panel.locator(".long-answer").first.inner_text().split()) == "12345678902"
    click_button(wait_for_idle(panel), "Test on more problems")
    expect(panel.locator(".scores .name")).to_have_text(names)
    expect(panel.locator(".scores span")).to_have_text(["20 of 20"] * 2)


def test_long_sum_concurrency_and_replacement(open_tab, monkeypatch):
    active_lengths = []

    def generate_zeros_slowly(_, prompt):
        active_lengths.append(len(prompt))
        try:
            while True:
                time.sleep(0.02)
                yield SUM_ZERO
        finally:
            active_lengths.remove(len(prompt))

    page = open_tab("addition")
    panel = wait_for_idle(page.locator("#addition"))
    monkeypatch.setattr("app.components.long_sums.generate_digits", generate_zeros_slowly)
    click_button(panel, "1,000 digits")
    expect(get_main_input(panel)).to_have_value(re.compile(r"^[1-9]\d{999} \+ [1-9]\d{999}$"))
    expect(panel.locator("hgroup .name")).to_have_text(
        ["long-addition-random", "long-addition-trained"]
    )
    expect(page.locator("#addition-0 .verdict")).to_contain_text(re.compile(r"✗ wrong\s+writing"))
    assert active_lengths == [2003] * 2

    monkeypatch.setattr("app.components.scores.NUM_SCORED_PROBLEMS", 5)
    click_button(panel, "Test on more problems")
    expect(panel.locator(".scores span")).to_have_count(2)
    submit_problem(panel, "1+2")
    expect(panel.locator(".answer")).to_have_text(["3"] * 2)
    wait_until(page, lambda: not active_lengths)


def test_head_switches_preserve_prompt_and_seed(open_tab, models):
    page = open_tab("stories")
    panel = select_shipped_story_models(page)
    set_sampling(panel, 8)
    click_button(panel, "a rare name")
    expect(page.locator("#stories-0 .story")).to_contain_text("Zara")
    before = [wait_for_idle(panel).locator(f"#stories-{side}").inner_text() for side in (0, 1)]
    seed, model = int(re.search(r"seed (\d+)", before[0])[1]), models["stories-random"].model
    with model.intervene(ablate="blocks.0.head.3"):
        story = generate_expected_story(model, EXAMPLE_PROMPTS["a rare name"], 8, seed)

    open_model_choices(panel)
    switch = panel.get_by_label("Layer 1, head 4 (repeats names)").first
    switch.uncheck()
    expect(page.locator("#stories-0 .heads-off")).to_contain_text("repeats names")
    assert wait_for_idle(panel).locator("#stories-0 .story > span").text_content() == story
    assert page.locator("#stories-1").inner_text() == before[1]
    expect(page).to_have_url(re.compile(r"stories.off-0=stories-random%3A1.4"))
    page.go_back()
    expect(switch).to_be_checked()
    expect(page.locator("#stories-0")).to_have_text(before[0], use_inner_text=True)


def test_dyck(open_tab):
    page = open_tab("dyck")
    panel = wait_for_idle(page.locator("#dyck"))
    submit_problem(panel, "(()))(")
    expect(page.locator("#dyck-details-0")).to_contain_text("Bracket 5 closes nothing")
    expect(page.locator("#dyck-0 .answer")).to_have_text("unbalanced")
    click_button(panel, "balanced")
    expect(page.locator("#dyck-1 .answer")).to_have_text("balanced")
    expect(page.locator("#dyck-details-1 circle.mistake")).to_have_count(0)
    panel.get_by_text("Where attention looks").click()
    expect(panel.locator("#dyck-map-0 text")).to_have_count(2 * 15)
    expect(panel.locator(".attention text[transform]")).to_have_count(0)
    open_model_choices(panel)
    with delay_replies(page, "dyck-solve", 3):  # the boxes stay while requests replace each other
        for head in (1, 2, 3):
            panel.get_by_label(f"Layer 1, head {head}").first.uncheck()
    expect(page.locator("#dyck-0 .heads-off")).to_contain_text("layer 1, head 2; layer 1, head 3.")
    expect(page.locator("#dyck-1 .heads-off")).to_have_count(0)
    select_choice(panel, "Left model", "dyck-trained")  # the switches belong to the other model
    expect(page.locator("#dyck-0 .name")).to_have_text("dyck-trained")
    expect(panel.locator(".heads-off, .switches [type=checkbox]:not(:checked)")).to_have_count(0)


@pytest.mark.parametrize(
    ("tab", "name", "limit"),
    [("recall", "modular", "198"), ("programs", "shared-body", "9,999,999,999")],
)
def test_oversized_sum_error_message(open_tab, tab, name, limit):
    panel = wait_for_idle(open_tab(tab).locator(f"#{name}"))
    submit_problem(panel, "1" * MAX_PROBLEM_CHARS + "+1")
    expect(get_status(panel)).to_contain_text(re.compile(f"too long.* from 0 to {limit},"))


def test_khop_cards_match_scores(open_tab, monkeypatch):
    monkeypatch.setattr("app.components.scores.NUM_SCORED_PROBLEMS", 40)
    page = open_tab("khop")
    panel = wait_for_idle(page.locator("#khop"))
    submit_problem(panel, "2 : adcbcadb")
    expect(page.locator("#khop-details-1 .visited")).to_have_text(["b", "c", "b"])
    expect(page.locator("#khop-details-1 .hop-number")).to_have_text(["1", "2", "start"])
    expect(page.locator("#khop-details-1 .arrowhead")).to_have_count(4)

    click_button(panel, "four hops")
    expect(page.locator("#khop-details-0 .hop-number")).to_have_text([*"1234", "start"])
    expect(panel.locator(".verdict")).to_contain_text(["✓ right"] * 2)
    assert "fail" not in panel.text_content()
    click_button(wait_for_idle(panel), "Test on more problems")
    expect(panel.locator(".by-group").first).to_have_text(
        re.compile(" · ".join(rf"k = {k}: \d+ of \d+" for k in range(1, 5)))
    )

    select_choice(panel, "Right model", "target-khop")
    expect(page.locator("#khop-1 .error-message")).to_be_visible()
    click_button(wait_for_idle(panel), "Test on more problems")
    expect(panel.locator(".scores footer")).to_contain_text("k at most 1")


def test_shared_body_panel(open_tab, models):
    panel, bodies, embeddings = (
        wait_for_idle(open_tab("programs").locator("#shared-body")),
        set(),
        set(),
    )
    for task in ("modular", "needle", "dyck", "composition", "addition"):
        panel.locator(f"[value={task}-random]").check()
        expect(wait_for_idle(panel).locator(".name")).to_have_text(f"{task}-random")
        answer = models[f"{task}-random"].model.solve(get_main_input(panel).input_value())
        expect(panel.locator(".answer")).to_have_text(answer)
        bodies.add(panel.locator("#shared-body-body").inner_html())
        embeddings.add(panel.locator(".embedding-matrices").inner_html())
    assert (len(bodies), len(embeddings)) == (1, 5)
    expect(panel.locator(".heatmap-grid img")).to_have_count(12)
    submit_problem(panel, MARKUP)
    expect(get_status(panel)).to_contain_text("Type a sum")


def test_programs_share_fixed_body(open_tab):
    panel = wait_for_idle(open_tab("programs").locator("#programs"))
    for body in ("sparse", "random"):
        panel.locator(f"[name=kind][value={body}]").check()
        bodies, pictures = set(), set()
        for program, answer in (("target-khop", "a"), ("target-dyck", "unbalanced")):
            panel.locator(f"[value={program}]").check()
            expect(wait_for_idle(panel).locator(".answer")).to_have_text([answer] * 2)
            expect(panel.locator(".agreement")).to_contain_text("They agree,")
            assert float(panel.locator(".difference").text_content()) < 1e-8
            bodies.add(panel.locator(".fixed-body").inner_html())
            pictures.add(panel.locator(".heatmap-grid").inner_html())
        assert (len(bodies), len(pictures)) == (1, 2)
        assert ("layer 2 query" in pictures.pop()) == (body == "sparse")
        assert ("zeros and ones" in bodies.pop()) == (body == "sparse")


def test_custom_task_panel(open_tab, models):
    page = open_tab("yours")
    panel = wait_for_idle(page.locator("#task-sorting"))
    expect(panel.locator("h2")).to_have_text("Sorting")
    submit_problem(panel, "31415")
    expect(page).to_have_url(re.compile("task-sorting.problem=31415"))
    expect(panel.locator(".truth")).to_have_text(["1 1 3 4 5"] * 2)
    answers = [models[name].model.solve("31415") for name in ("lora", "mlp")]
    expect(panel.locator(".answer")).to_have_text(answers)
    expect(panel.locator(".training-note")).to_have_text(["Training may have included it."] * 2)
    expect(page.locator("#task-sorting-0 .model-picture .learned")).to_contain_text(["LoRA"])
    expect(page.locator("#task-sorting-1 .model-picture .learned")).to_contain_text(["body"])
    expect(page.locator("#task-sorting-1 .model-picture .frozen")).to_have_count(3)
    click_button(panel, "random")
    expect(panel.locator(".training-note")).to_have_text(["Kept out of training."] * 2)
    command = "randombody solve RUN_DIRECTORY --task FILE.py:Sorting"
    expect(panel.locator(".solve-commands code")).to_contain_text([command] * 2)
    submit_problem(panel, MARKUP)
    expect(get_status(panel)).to_have_text("Type 5 digits.")


def test_small_task_with_single_model(open_tab, models):
    panel = wait_for_idle(open_tab("yours").locator("#task-sevens"))
    expect(panel.locator(".card")).to_have_count(1)
    submit_problem(panel, next(iter(models["sevens"].task.table.train)))
    expect(panel.locator(".training-note")).to_have_text("From the training set.")
    click_button(panel, "Test on more problems")
    count = len(models["sevens"].task.table.test)
    expect(panel.locator(".scores")).to_contain_text(f"has only these {count},")
