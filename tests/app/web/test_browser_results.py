"""The Results tab's seed captions, in a browser."""

import pytest
from playwright.sync_api import expect

from tests.app.web.browser_helpers import select_choice, wait_for_idle

pytestmark = pytest.mark.slow


def test_every_chart_has_seed_caption(open_tab):
    panel = wait_for_idle(open_tab("results").locator("#results"))
    expect(panel.locator(".headline .seed-count")).to_have_text(["The median of 3 seeds."] * 2)
    for experiment, chart_title, seeds in (
        ("memorization", "recalled", "3 seeds"),
        ("mechanism", "trained: layer", "1 seed"),  # its verdict uses three
        ("tasks", "Median over seeds", "1 to 3 seeds, depending on the setting"),
        ("tasks", "Two recipes", "1 seed"),
    ):
        select_choice(panel, "Experiment", experiment)
        caption = panel.locator("figure", has_text=chart_title).first.locator("figcaption")
        expect(caption).to_have_text(f"This chart shows {seeds}.")
        expect(caption).to_be_visible()
        expect(panel.locator("figcaption.seed-count")).to_have_count(
            panel.locator(".finding svg").count()
        )
