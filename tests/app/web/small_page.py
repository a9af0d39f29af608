"""A minimal Gradio page for testing the server's limits, and an HTTP client for it."""

import threading
import time
from contextlib import contextmanager

import gradio as gr
import httpx

from app import server


def make_small_page():
    """Return a page whose /echo records its `calls`, and blocks on "wait" until `release`."""
    calls, release = [], threading.Event()

    def echo(text):
        if len(text) > 100:
            raise gr.Error("Too long.", print_exception=False)
        calls.append(text)
        yield text
        if text == "wait":
            release.wait(60)

    with gr.Blocks(analytics_enabled=False) as page:
        textbox = gr.Textbox()
        textbox.submit(echo, textbox, gr.Textbox(), api_name="echo")
        textbox.blur(calls.append, textbox, api_name="unqueued", queue=False)
    page.calls, page.release = calls, release
    return page


class ApiClient(httpx.Client):
    """Calls Gradio's HTTP API as curl would, under any session name."""

    def submit(self, session, text="hello", endpoint="echo"):
        return self.post(f"call/{endpoint}", json={"data": [text], "session_hash": str(session)})

    def collect(self, submitted, endpoint="echo"):
        return self.get(f"call/{endpoint}/{submitted.json()['event_id']}").text

    def call(self, session, text="hello", endpoint="echo"):
        return self.collect(self.submit(session, text, endpoint), endpoint)


@contextmanager
def serve_page(page, **settings):
    url = server.launch(page, "127.0.0.1", None, **settings)
    try:
        with ApiClient(base_url=f"{url}gradio_api", timeout=30) as client:
            yield client
    finally:
        page.close(verbose=False)


def wait_until(condition):
    """Return whether the condition comes true within 30 seconds."""
    for _ in range(3000):
        if condition():
            return True
        time.sleep(0.01)
    return False
