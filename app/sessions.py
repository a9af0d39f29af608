"""Middleware that evicts old Gradio sessions and their unread replies.

Gradio holds a reply until a client reads it, and a session until its stream is dropped. It has no
setting for either, so the middleware does both over Gradio's HTTP API, as a client would.
"""

import asyncio
import json
import re
from collections import Counter
from contextlib import suppress
from urllib.parse import urlencode

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

API_PREFIX = "/gradio_api/"
QUEUE_ROUTES = re.compile(rf"{API_PREFIX}(queue/join|queue/data|call/)")
DRAIN_SECONDS = 60  # a request that nobody reads is stopped if it runs for this much longer
DROP_SECONDS = 0.05  # long enough for Gradio to start waiting on the stream


class ExpireSessions:
    """Keep the sessions of the latest `max_requests` requests, and any with an open stream."""

    def __init__(self, app: ASGIApp, max_requests: int) -> None:
        self.app, self.max_requests = app, max_requests
        self.uncollected: dict[str, list[str]] = {}  # event ids by session, oldest session first
        self.open_streams = Counter[str]()
        self.expiring: dict[str, asyncio.Task[None]] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not QUEUE_ROUTES.search(scope["path"]):
            await self.app(scope, receive, send)
        elif scope["method"] == "POST":
            with suppress(ClientDisconnect):
                await self._handle_submit(scope, await Request(scope, receive).body(), send)
        else:
            await self._handle_stream(scope, receive, send)

    async def _handle_submit(self, scope: Scope, body: bytes, send: Send) -> None:
        session, original_scope = _get_json_field(body, "session_hash"), dict(scope)
        if session in self.expiring:  # or its new reply would be discarded with the old ones
            await asyncio.wait([self.expiring[session]])

        async def replay_body() -> Message:
            return {"type": "http.request", "body": body}

        async def record_and_send(message: Message) -> None:
            if event_id := _get_json_field(message.get("body", b""), "event_id"):
                name = event_id if session is None else session  # Gradio's default
                self.uncollected[name] = [*self.uncollected.pop(name, []), event_id]
                self._expire_oldest(original_scope)
            await send(message)

        await self.app(scope, replay_body, record_and_send)

    async def _handle_stream(self, scope: Scope, receive: Receive, send: Send) -> None:
        event_id = scope["path"].rpartition("/")[2]
        owners = (name for name, event_ids in self.uncollected.items() if event_id in event_ids)
        session = next(owners, Request(scope).query_params.get("session_hash", event_id))
        self.open_streams[session] += 1
        try:
            await self.app(scope, receive, send)
        finally:
            self.open_streams -= Counter([session])  # this also removes a count of zero
            if session in self.uncollected:
                self.uncollected[session] = []

    def _expire_oldest(self, scope: Scope) -> None:
        idle = {
            session: max(1, len(event_ids))
            for session, event_ids in self.uncollected.items()
            if session not in self.open_streams
        }
        excess = sum(idle.values()) - self.max_requests
        for session, num_requests in idle.items():
            if excess <= 0:
                break
            excess -= num_requests
            has_replies = bool(self.uncollected.pop(session))
            self.expiring[session] = asyncio.create_task(
                self._end_session(scope, session, has_replies)
            )

    async def _end_session(self, scope: Scope, session: str, has_replies: bool) -> None:
        with suppress(Exception):  # Gradio raises if the client has already dropped the session
            if has_replies:
                await self._discard_stream(scope, session, DRAIN_SECONDS)
            await self._discard_stream(scope, session, DROP_SECONDS)
        self.expiring.pop(session, None)

    async def _discard_stream(self, scope: Scope, session: str, seconds: float) -> None:
        """Read the session's stream until it ends, or disconnect after `seconds`."""
        started = asyncio.Event()

        async def disconnect_on_timeout() -> Message:
            await started.wait()
            await asyncio.sleep(seconds)
            return {"type": "http.disconnect"}

        async def discard_message(message: Message) -> None:
            started.set()

        request = {
            "method": "GET",
            "path": f"{scope['path'].partition(API_PREFIX)[0]}{API_PREFIX}queue/data",
            "query_string": urlencode({"session_hash": session}).encode(),
            "headers": [],
            "asgi": {"version": "3.0", "spec_version": "2.3"},  # a disconnect cancels the response
        }
        await self.app({**scope, **request}, disconnect_on_timeout, discard_message)


def _get_json_field(body: bytes, name: str) -> str | None:
    """Return a text field of a JSON object, or None. Gradio reports a malformed body itself."""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        if isinstance(value := json.loads(body)[name], str):
            return value
    return None
