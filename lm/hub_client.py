"""The retries and timeouts of every download from the Hugging Face Hub."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

MIN_READ_TIMEOUT = 30  # seconds of silence before a request is sent again
MAX_TIMEOUT = 24 * 3600  # the HTTP client overflows on values that HF_HUB_*_TIMEOUT may hold


@contextmanager
def use_download_client() -> Iterator[None]:
    """Give each of huggingface_hub's requests within the block retries and a valid timeout."""
    from huggingface_hub import get_session, set_client_factory

    # Copies of the current client keep any proxy or certificates that the user has set on it.
    original = copy.copy(get_session())
    set_client_factory(partial(_make_retrying_client, original))
    try:
        yield
    finally:
        set_client_factory(partial(copy.copy, original))


def _make_retrying_client(original: Any) -> Any:
    from huggingface_hub.utils import http_backoff

    client = copy.copy(original)
    hooks = original.event_hooks
    client.event_hooks = hooks | {"request": [*hooks["request"], _set_timeouts]}

    def send(method: Any, url: str, **options: Any) -> Any:
        is_needed = "/api/datasets/" in url  # the others, such as telemetry, may fail
        return (http_backoff if is_needed else client.request)(method, url, **options)

    # huggingface_hub retries downloads and listings, but not its calls of `get` and `post`.
    client.get, client.post = partial(send, "GET"), partial(send, "POST")
    return client


def _set_timeouts(request: Any) -> None:
    """Give every phase of the request a timeout, which a listing of files would otherwise lack."""
    from huggingface_hub import constants

    timeouts = {
        phase: min(seconds or constants.HF_HUB_DOWNLOAD_TIMEOUT, MAX_TIMEOUT)
        for phase, seconds in request.extensions["timeout"].items()
    }
    request.extensions["timeout"] = timeouts | {"read": max(timeouts["read"], MIN_READ_TIMEOUT)}
