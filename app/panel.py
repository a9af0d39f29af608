"""Panels, through which the page calls the server. panel.js is the client side.

A panel is HTML with input fields and empty slots. Each of its views is a function from the values
of some fields to the HTML of some slots. The browser calls a view when its inputs change, and
aborts the request if a newer one replaces it, which closes the view's generator and ends its work.
"""

import logging
import math
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import gradio as gr
from markupsafe import Markup

from app.render import render
from lm.errors import UserError
from lm.text.cleaning import replace_surrogates

Slots = dict[str, str]  # HTML by slot name; a slot that is left out keeps its contents

MAX_TEXT_CHARS = 2000  # in any field but "problem", whose limit is its task's
# Each kind of request has a queue of its own, so that a slow kind never blocks a quick one.
CONCURRENCY_LIMITS = {"answers": 4, "scores": 2, "sums": 8, "stories": 8, "training": 4}

log = logging.getLogger(__name__)


class View(NamedTuple):
    """A function that fills slots, or a generator that streams them, and the fields it reads."""

    fn: Callable[..., Slots | Iterator[Slots]]
    inputs: Sequence[str]  # the names of the fields whose values `fn` receives, as strings
    wait_for: str = ""  # the name of a button; the view is not called until it has been pressed
    queue: str = "answers"  # a key of CONCURRENCY_LIMITS

    def handle_request(self, values: list[str]) -> Iterator[dict[str, Any]]:
        """Yield the replies to one request. An exception becomes the view's status message."""
        try:
            if not isinstance(values, list) or len(values) != len(self.inputs):
                raise UserError("This page is older than the server. Reload it.")
            limits = (math.inf if name == "problem" else MAX_TEXT_CHARS for name in self.inputs)
            result = self.fn(*map(validate_text, values, limits))
            for slots in [result] if isinstance(result, dict) else result:
                yield {"slots": slots}
        except UserError as error:
            yield {"error": str(error)}
        except Exception as error:
            log.exception("A view raised an exception.")
            yield {"error": describe_exception(error), "retryable": True}


class Panel:
    """A named group of views. Creating it registers the endpoint NAME-VIEW for each of them."""

    def __init__(self, name: str, /, **views: View) -> None:
        self.name, self.views = name, views
        for view_name, view in views.items():
            gr.api(
                view.handle_request,
                api_name=f"{name}-{view_name}",
                api_visibility="undocumented",  # /generate is the only public endpoint
                concurrency_id=view.queue,
                concurrency_limit=CONCURRENCY_LIMITS[view.queue],
            )

    def render(self, template: str, **context: Any) -> str:
        """Return templates/panels/TEMPLATE.html inside the element that panel.js drives."""
        views = {
            name: {"inputs": view.inputs, "waitFor": view.wait_for}
            for name, view in self.views.items()
        }
        content = Markup(render(f"panels/{template}", panel=self.name, **context))
        return render("panel", panel=self.name, views=views, content=content)

    def add_to_page(self, template: str, **context: Any) -> None:
        gr.HTML(self.render(template, **context), js_on_load=None, apply_default_css=False)


def describe_exception(error: Exception) -> str:
    """Name the type of `error` and the function that raised it. Its message may hold a path."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return (
        f"{frame.f_code.co_qualname} raised {type(error).__name__}. "
        "The server's log has the traceback."
    )


def get_choice[T](choices: Mapping[str, T], name: str) -> T:
    """Look up a name that a visitor sent. It is only ever a key, and never opened as a path."""
    if not isinstance(name, str) or name not in choices:
        raise UserError(f"Choose one of these: {', '.join(choices)}.")
    return choices[name]


def validate_text(value: object, limit: float = MAX_TEXT_CHARS) -> str:
    """Return a visitor's value as valid Unicode, or raise if it is too long."""
    text = "" if value is None else str(value)
    if len(text) > limit:
        raise UserError(f"The text has {len(text):,} characters; the limit is {limit:,}.")
    return replace_surrogates(text)
