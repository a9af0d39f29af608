"""Long sums and head switches, called as the browser calls them but without a server."""

import html
import re
from itertools import zip_longest

import gradio as gr
import pytest

from app import generation
from app.components.head_switches import select_entries
from app.components.scores import render_scores
from app.panel import Panel
from app.registry import load_registry
from app.tabs import addition, stories, tasks
from randombody.experiments.length import Curve
from tests.support import train_on_task

pytestmark = pytest.mark.slow
LAYER_1 = "1.1 1.2 1.3 1.4"
A, B = 7**150, 3**200  # of 127 and 96 digits, so that the prompt takes three passes


@pytest.fixture(scope="module")
def shipped():
    return load_registry([])


def build_panel(build_tab, *args):
    """Return the tab's panel, and the context of its template."""
    added = []
    with pytest.MonkeyPatch.context() as patch, gr.Blocks(analytics_enabled=False):
        patch.setattr(Panel, "add_to_page", lambda panel, _, **kw: added.append((panel, kw)))
        build_tab(*args)
    return added[0]


def call_view(panel, view, *values):
    return [reply["slots"] for reply in panel.views[view].handle_request(list(values))]


def extract_text(card, css_class):
    inner = re.search(rf'<(\w+) class="{css_class}"[^>]*>(.*?)</\1>', card, re.DOTALL)[2]
    return html.unescape(re.sub("<.*?>", "", inner))


def extract_digits(card):
    return "".join(extract_text(card, "long-answer").split())


def test_long_sum_digit_comparison(shipped):
    panel, _ = build_panel(addition.build, shipped)
    cards = ["addition-random", "", "addition-trained", f"long-addition-trained:{LAYER_1}"]
    first, *_, last = call_view(panel, "solve", f"{A}+{B}", *cards)
    (maps,) = call_view(panel, "maps", f"{A}+{B}", "open", "", "", *cards)
    assert "at most 128 tokens" in maps["map-0"]
    assert extract_digits(first["0"]) == "·" * 127
    assert "addition-random cannot read" in last["0"]
    assert extract_digits(last["0"]) == str(A + B)
    assert "✓ right" in last["0"]

    model = shipped["long-addition-trained"].model
    with model.intervene(ablate="blocks.0.head.?"):
        expected = model.solve(f"{A}+{B}").zfill(128)
    mistakes = sum(a != b for a, b in zip(expected, str(A + B).zfill(128), strict=True))
    expected = expected.removeprefix("0")
    assert extract_digits(last["1"]) == expected
    assert (
        extract_text(last["1"], "digits-right") == f"{len(expected) - mistakes} of {len(expected)}"
    )
    assert last["1"].count("<mark>") == mistakes > 0
    assert "✗ wrong" in last["1"]


@pytest.mark.parametrize(("digits", "name"), [(10, "addition"), (11, "long-addition")])
def test_long_models_selected_above_ten_digits(shipped, digits, name):
    panel, _ = build_panel(addition.build, shipped)
    *_, last = call_view(panel, "solve", "9" * digits + "+1", *["addition-random", ""] * 2)
    assert extract_text(last["0"], "name") == f"{name}-random"


def test_length_curve_requires_records(shipped, monkeypatch):
    def render_tab(curves):
        monkeypatch.setattr(addition, "load_length_curves", lambda: curves)
        panel, context = build_panel(addition.build, shipped)
        return panel.render("addition", **context)

    assert "polyline" not in render_tab({})
    page = render_tab({"random": Curve([1, 10, 1000], [1, 0.75, 0.5], [8, 8, 4])})
    assert 'points="0.0,0.0 33.33,25.0 100.0,50.0 "' in page
    assert "Random body: <b>50.0%</b> of 4<" in page


def test_user_long_addition_run_listed(tmp_path):
    run = train_on_task(tmp_path / "mine", task="long-addition", set=("sums=4",))
    models = load_registry([str(run.directory)])
    panel, context = build_panel(addition.build, models)
    assert "mine" in context["defaults"]
    assert tasks.find_custom_tasks(models) == []
    problem = f"{7**20}+1"
    *_, last = call_view(panel, "solve", problem, *["mine", ""] * 2)
    assert int(extract_digits(last["0"])) == int(models["mine"].model.solve(problem))


def test_head_ablation_applies_per_card(shipped):
    panel, _ = build_panel(tasks.build, shipped, ["modular"])
    model = shipped["modular-random"].model
    with model.intervene(ablate="blocks.*.head.?"):
        broken = model.solve("12+190")
    all_heads = f"modular-random:{LAYER_1} 2.1 2.2 2.3 2.4 9.9 *"  # the last two name no head
    cards = ["modular-random", all_heads, "modular-random", ""]
    (slots,) = call_view(panel, "solve", "12+190", *cards)
    assert extract_text(slots["0"], "answer") == broken != extract_text(slots["1"], "answer") == "3"
    scores = render_scores(select_entries(shipped, cards))
    off, on = map(int, re.findall(r"(\d+) of 200<", scores))
    assert off < 20 < 190 < on
    assert "with 8 heads off" in scores
    assert slots["commands"].count("randombody solve") == 1  # the command cannot ablate heads


def test_head_ablation_isolated_from_shared_batch(shipped):
    entry = shipped["stories-random"]
    prompt, settings = stories.EXAMPLE_PROMPTS["a rare name"], {"max_tokens": 30, "temperature": 0}
    (plain,) = entry.model.generate([prompt], **settings)
    with entry.model.intervene(ablate="blocks.0.head.3"):
        (ablated,) = entry.model.generate([prompt], **settings)
    assert "Zara" in plain
    assert "Zara" not in ablated

    # The first visitor, whose request creates the shared batch, has the induction head off.
    switches = [str(entry.induction_head), "", "1.4", ""]
    streams = [
        generation.start_story(entry.ablate_heads(off), prompt, 30, 0, 0, 1, 0) for off in switches
    ]
    texts = ["".join(pieces) for pieces in zip(*zip_longest(*streams, fillvalue=""), strict=True)]
    assert texts == [ablated, plain, ablated, plain]
    assert entry.ablated_heads == ()
