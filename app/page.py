"""Assemble the page from its tabs."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr

from app.registry import Registry
from app.render import render
from app.tabs import addition, composition, programs, results, stories, tasks, train
from randombody.experiments import PAPERS

# Each tab's title and builder, by its name in the URL, as in ?tab=train.
TABS: dict[str, tuple[str, Callable[[Registry], None]]] = {
    "yours": ("Your tasks", tasks.build_custom),
    "stories": ("Stories", stories.build),
    "train": ("Train", train.build),
    "addition": ("Addition", addition.build),
    "dyck": ("Brackets", partial(tasks.build, names=["dyck"])),
    "composition": ("Composition", composition.build),
    "recall": ("Modular and needle", partial(tasks.build, names=["modular", "needle"])),
    "khop": ("Hops", partial(tasks.build, names=["khop"])),
    "programs": ("Programs", programs.build),
    "results": ("Results", results.build),
}
APP_DIR = Path(__file__).parent
# address.js keeps the open tab in the URL. After Back, the header asks Gradio to select it.
DISPATCH_TAB_JS = '() => { document.dispatchEvent(new CustomEvent("tabselect", { detail: %s })); }'
TRIGGER_ON_BACK_JS = 'addEventListener("popstate", () => trigger("submit"));'
SELECT_TAB_FROM_URL_JS = """() => {
    const updates = new Map(%s);
    return updates.get(new URL(location).searchParams.get("tab")) ?? [...updates.values()][0];
}"""


def build(models: Registry, training: bool = True) -> gr.Blocks:
    """Return the page, without the tabs for which `models` has no model.

    With `training=False` it has no Train tab.
    """
    enabled = {
        "train": training,
        "results": any(entry.is_shipped for entry in models.values()),
    }
    names = [name for name in TABS if enabled.get(name, True)]
    with gr.Blocks(title="randombody", analytics_enabled=False, fill_width=True) as page:
        header = gr.HTML(
            render("header", paper=PAPERS[0]),
            js_on_load=TRIGGER_ON_BACK_JS,
            apply_default_css=False,
        )
        with gr.Tabs() as tabs:
            for name in names.copy():
                title, build_tab = TABS[name]
                with gr.Tab(title, id=name, elem_id=f"tab-{name}") as tab:
                    build_tab(models)
                if not tab.children:  # `build_tab` added no panel
                    tab.unrender()
                    names.remove(name)
                    continue
                tab.select(None, js=DISPATCH_TAB_JS % json.dumps(name), api_visibility="private")
        updates = [(name, gr.update(selected=name)) for name in names]
        select_tab = SELECT_TAB_FROM_URL_JS % json.dumps(updates)
        for listen in (page.load, header.submit):
            listen(None, outputs=tabs, js=select_tab, api_visibility="private")
    return page


def load_assets() -> dict[str, Any]:
    """Return the theme, CSS and scripts, as keyword arguments of `Blocks.launch`."""
    theme = gr.themes.Base(
        primary_hue="indigo",
        neutral_hue="slate",
        radius_size="lg",
        # Local fonts only, so that the page requests nothing from another host.
        font=[gr.themes.Font(name) for name in ("Inter", "system-ui", "sans-serif")],
        font_mono=[gr.themes.Font(name) for name in ("ui-monospace", "Menlo", "monospace")],
    )
    scripts = (path.read_text("utf-8") for path in sorted(APP_DIR.glob("*.js")))
    return {
        "theme": theme,
        "css": "".join(path.read_text("utf-8") for path in sorted(APP_DIR.glob("styles/*.css"))),
        "head": "".join(f'<script type="module">{script}</script>' for script in scripts),
    }
