"""The app under a path prefix, behind nginx set up as the docs say."""

import re
import socket
import subprocess
from contextlib import contextmanager

import gradio as gr
import pytest
from gradio_client import Client
from playwright.sync_api import expect

from app.page import build
from tests.app.web.browser_helpers import find_program
from tests.app.web.small_page import ApiClient, make_small_page, serve_page, wait_until
from tests.support import extract_code, find_free_port

pytestmark = pytest.mark.slow
PREFIX = "/randombody"
NGINX = """
daemon off; master_process off; pid nginx.pid; events {{}}
http {{ access_log off; {directories} server {{ listen 127.0.0.1:{port}; {location} }} }}
"""


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def nginx_proxy(tmp_path):
    nginx, port = find_program("/usr/sbin/nginx", "nginx"), find_free_port()
    (location,) = (code for code in extract_code("docs/deployment.md") if "proxy_pass" in code)
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    directories = " ".join(f"{kind}_temp_path {kind};" for kind in kinds)

    @contextmanager
    def start_proxy(page):
        with serve_page(page, root_path=f"{PREFIX}/") as direct:
            proxy_config = location.replace("7860", str(direct.base_url.port))
            settings = NGINX.format(directories=directories, port=port, location=proxy_config)
            (tmp_path / "nginx.conf").write_text(settings, "utf-8")
            command = [nginx, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]
            with subprocess.Popen(command) as proxy:
                try:
                    assert wait_until(lambda: is_listening(port))
                    yield f"http://127.0.0.1:{port}{PREFIX}/"
                finally:
                    proxy.kill()

    return start_proxy


def test_proxy_streams_downloads_and_limits(nginx_proxy, tmp_path):
    (archive := tmp_path / "run.zip").write_bytes(b"a run")
    with make_small_page() as page:
        gr.Button().click(lambda _: str(archive), gr.Textbox(), gr.File(), api_name="download")
    with nginx_proxy(page) as url, ApiClient(base_url=f"{url}gradio_api", timeout=30) as client:
        with client.stream(
            "GET", f"call/echo/{client.submit('a', 'wait').json()['event_id']}"
        ) as reply:
            lines = reply.iter_lines()
            assert 'data: ["wait"]' in lines  # while the function still waits
            page.release.set()
            assert "event: complete" in lines
        answer = client.call("a", endpoint="download")
        (link,) = (word for word in answer.split('"') if word.startswith(url))
        assert client.get(link).content == b"a run"
        assert client.submit("a", "x" * 300_000).status_code == 413
        assert client.post("run/echo", json={"data": ["direct"]}).status_code == 404
        assert client.post("upload").status_code == 404


def test_page_and_endpoint_under_prefix(nginx_proxy, models, browser):
    requested, errors = [], []
    with nginx_proxy(build(models)) as url:
        tab = browser.new_page()
        tab.on("request", lambda request: requested.append(request.url))
        tab.on("response", lambda reply: reply.status < 400 or errors.append(reply.url))
        tab.on("pageerror", lambda error: errors.append(str(error)))
        tab.goto(f"{url}?tab=stories")
        tab.get_by_role("button", name="Write", exact=True).first.click()
        expect(tab.get_by_text(re.compile(r"seed \d+")).first).to_be_visible(timeout=60_000)
        tab.close()
        client = Client(url, verbose=False, analytics_enabled=False)
        story = client.predict("stories-random", "One day", 5, seed=0, api_name="/generate")
        client.close()
    assert story == "".join(models["stories-random"].model.stream("One day", max_tokens=5, seed=0))
    assert all(request.startswith((url, "data:", "blob:")) for request in requested)
    assert not errors
