"""What the server keeps in memory after its visitors have gone."""

import gc
import sys
from collections import deque
from types import FunctionType, ModuleType

import pytest

from app import server
from tests.app.web.small_page import make_small_page, serve_page, wait_until

pytestmark = pytest.mark.slow
MAX_SESSIONS, MAX_IDLE_REQUESTS = 3, 5


@pytest.fixture(scope="module")
def page():
    return make_small_page()


@pytest.fixture(scope="module")
def client(page):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(server, "MAX_SESSIONS", MAX_SESSIONS)
        patch.setattr(server, "MAX_IDLE_REQUESTS", MAX_IDLE_REQUESTS)
        with serve_page(page) as client:
            yield client


def find_reachable_objects(page):
    """Walk from the page through containers and Gradio's objects, without naming any attribute."""
    seen, stack = {}, [page, page.app]
    while stack:
        item = stack.pop()
        if id(item) in seen or isinstance(item, type | ModuleType | FunctionType):
            continue
        seen[id(item)] = item
        if isinstance(item, dict):
            stack += [*item, *item.values()]
        elif isinstance(item, list | tuple | set | deque):
            stack += item
        elif type(item).__module__.startswith(("gradio", "asyncio.queues")):
            stack += gc.get_referents(item)
    return seen.values()


def send_sessions(client, name, count=2 * MAX_SESSIONS):
    for number in range(count):
        assert "event: complete" in client.call(f"{name} {number}")


def test_memory_per_visitor_bounded(page, client):
    def measure_bytes():
        send_sessions(client, "filler")
        return sum(map(sys.getsizeof, find_reachable_objects(page)))

    before, visitors = measure_bytes(), 20
    for number in range(visitors):
        session = f"visitor {number}"
        submitted = client.submit(session, "x" * 100_000 if number % 4 == 0 else "hello")
        if number % 4 < 2:  # refused or answered; the others cancel, or never collect
            client.collect(submitted)
        elif number % 4 == 2:
            client.post("cancel", json=submitted.json() | {"session_hash": session, "fn_index": 0})
    assert (measure_bytes() - before) / visitors < 6000


def test_rejected_prompt_evicted_with_session(page, client):
    def is_retained(prefix):
        return any(
            isinstance(x, str) and x.startswith(prefix) for x in find_reachable_objects(page)
        )

    assert "Too long." in client.call("long-winded", "refused " * 20_000)
    assert is_retained("long-winded")  # the control: the walk reaches Gradio's sessions
    send_sessions(client, "later")
    assert wait_until(lambda: not is_retained("refused "))


def test_running_request_survives_eviction(page, client):
    submitted = client.submit("patient", "wait")
    with client.stream("GET", f"call/echo/{submitted.json()['event_id']}") as stream:
        assert wait_until(lambda: "wait" in page.calls)
        send_sessions(client, "crowd")
        page.release.set()
        assert b'complete\ndata: ["wait"]' in stream.read()


@pytest.mark.parametrize("session", [None, "one for all", "one each {}"])
def test_uncollected_replies_discarded(page, client, session):
    event_ids = set()
    for number in range(6 * MAX_IDLE_REQUESTS + 1):
        body = {"data": [f"unread {number}"], "session_hash": session and session.format(number)}
        submitted = client.post("call/echo", json=body)
        event_ids.add(submitted.json()["event_id"])

    def count_retained():
        page.calls.clear()
        texts = {x for x in find_reachable_objects(page) if isinstance(x, str)}
        return max(len(texts & event_ids), sum(text.startswith("unread ") for text in texts))

    assert wait_until(lambda: count_retained() <= MAX_IDLE_REQUESTS)
    assert f'complete\ndata: ["unread {number}"]' in client.collect(submitted)
    send_sessions(client, "afterwards")
    assert wait_until(lambda: count_retained() == 0)
