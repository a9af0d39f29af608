"""The server's limits on requests, its blocked routes, and its launch settings."""

import http.client
import json
import socket
from contextlib import closing
from unittest.mock import Mock

import pytest

from app import server
from lm.errors import UserError
from tests.app.web.small_page import make_small_page, serve_page, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def page():
    return make_small_page()


@pytest.fixture(scope="module")
def client(page):
    with serve_page(page) as client:
        yield client


@pytest.mark.parametrize("route", ["queue/join", "call/echo", "call/v2/echo", "run/echo", "cancel"])
@pytest.mark.parametrize("chunked", [False, True])
def test_reject_oversized_body_early(client, route, chunked):
    size = server.MAX_BODY_BYTES + 1
    with closing(
        http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=30)
    ) as connection:
        connection.putrequest("POST", f"/gradio_api/{route}")
        connection.putheader("Content-Type", "application/json")
        connection.putheader(
            *(("Transfer-Encoding", "chunked") if chunked else ("Content-Length", size))
        )
        connection.endheaders(b"%x\r\n%s\r\n" % (size, b" " * size) if chunked else None)
        # A blocked route never reads its body, so a body of unstated length gets the route's 404.
        assert connection.getresponse().status == (404 if chunked and route == "run/echo" else 413)


def test_accept_max_size_body(client):
    body = json.dumps({"data": ["large"]}).ljust(server.MAX_BODY_BYTES)
    submitted = client.post("call/echo", content=body, headers={"Content-Type": "application/json"})
    assert 'complete\ndata: ["large"]' in client.collect(submitted)


@pytest.mark.parametrize("route", ["run/{}", "run/{}/", "api/{}", "api/{}/"])
def test_reject_queue_bypass(client, page, route):
    for listener in page.config["dependencies"]:
        for name, fn_index in ((listener["api_name"], None), ("predict", listener["id"])):
            reply = client.post(route.format(name), json={"data": ["direct"], "fn_index": fn_index})
            assert (reply.status_code, reply.text) == (404, "This app does not offer that.")
    assert "direct" not in page.calls


@pytest.mark.parametrize(
    "request_",
    [
        *("POST component_server", "POST stream/1", "POST upload", "POST process_recording"),
        *("GET upload_progress", "GET deep_link", "GET proxy={}", "GET file={}", "GET file/{}"),
    ],
)
def test_unused_routes_blocked(client, request_):
    reply = client.request(*request_.format(client.base_url).split())
    assert (reply.status_code, reply.text) == (404, "This app does not offer that.")


def test_full_queue_rejects_all_routes(client, page):
    submitted = [client.submit("busy", "wait") for _ in range(server.DEFAULT_CONCURRENCY)]
    assert wait_until(lambda: page.calls.count("wait") == server.DEFAULT_CONCURRENCY)
    submitted += [client.submit("busy") for _ in range(server.MAX_QUEUE_SIZE)]
    late = {"data": ["late"], "fn_index": 0, "session_hash": "late"}
    rejected = [
        client.post("queue/join", json=late),
        client.post("call/echo", json=late),
        client.post("call/v2/echo", json={"text": "late"}),
    ]
    page.release.set()
    assert [reply.status_code for reply in rejected] == [503] * 3
    assert client.collect(submitted[-1]).count("event: complete") == len(submitted)


@pytest.fixture
def tunnel(monkeypatch):
    monkeypatch.setattr("gradio.networking.setup_tunnel", opener := Mock())
    opener.return_value = "https://tunnel.invalid"
    return opener


@pytest.mark.parametrize("hosted", [False, True])
def test_no_tunnel_without_share(tunnel, monkeypatch, hosted):
    monkeypatch.setenv("GRADIO_SHARE", "True")
    monkeypatch.setattr("gradio.utils.is_hosted_notebook", lambda: hosted)
    with serve_page(page := make_small_page()) as client:
        assert (page.is_hosted_notebook, client.base_url.host) == (hosted, "127.0.0.1")
    tunnel.assert_not_called()


def test_share_opens_tunnel_and_prints_url(tunnel, monkeypatch, capsys):
    monkeypatch.setattr("torch.set_num_threads", Mock())
    page = make_small_page()
    page.block_thread = page.close
    server.serve(lambda: page, "127.0.0.1", None, share=True)
    assert tunnel.call_args.kwargs["local_port"] == page.server_port
    assert "randombody is running at https://tunnel.invalid " in capsys.readouterr().out


def test_tunnel_failure_error(tunnel):
    tunnel.side_effect = ValueError
    with pytest.raises(UserError, match="Could not open a public link"):
        server.launch(page := make_small_page(), "127.0.0.1", None, share=True)
    assert not page.is_running


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *(({"root_path": x}, "a path such as") for x in ("demo", "/a b", "/a?b", "//a", "/..")),
        ({"root_path": "/demo", "share": True}, "Drop one"),
        ({"host": "x" * 64}, "no such host"),
        ({}, r"Cannot listen on 127.0.0.1:\d+: [^(]+\. Choose another"),
    ],
)
def test_validate_settings_before_page_build(settings, message):
    with (
        socket.create_server(("127.0.0.1", 0)) as used_port,
        pytest.raises(UserError, match=message),
    ):
        defaults = {"host": "127.0.0.1", "port": used_port.getsockname()[1]}
        server.serve(pytest.fail, **defaults | settings)
