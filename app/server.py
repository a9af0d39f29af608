"""Serve the page, with limits on request size, queue length and Gradio's routes."""

import os
import re
import signal
import socket
from collections.abc import Callable

import gradio as gr
import torch
from starlette.middleware import Middleware
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from app.page import load_assets
from app.sessions import ExpireSessions
from lm.errors import UserError, require_range
from lm.machine import count_process_cores

DEFAULT_CONCURRENCY = 4  # for /generate; app/panel.py sets the limits of the page's own requests
MAX_QUEUE_SIZE = 32
MAX_BODY_BYTES = 256_000
MAX_IDLE_REQUESTS = 500  # a reply is discarded if it is not collected before this many newer ones
# Gradio copies the page's config for each session. The page has no gr.State, so evicting a session
# loses no state, and a small capacity suffices.
MAX_SESSIONS = 32
BLOCKED_ROUTES = re.compile(
    r"""/gradio_api/(
        run/ | api/ | component_server           # call a function outside the queue
      | stream/                                  # change a running request's input
      | upload | process_recording | deep_link   # write to the disk
      | proxy= | file[=/]https?:                 # fetch from another host
    )""",
    re.VERBOSE | re.IGNORECASE,
)


class BlockUnusedRoutes:
    """Middleware that answers 404 on Gradio's routes that would bypass the queue's limits."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and BLOCKED_ROUTES.search(scope["path"]):
            await PlainTextResponse("This app does not offer that.", 404)(scope, receive, send)
        else:
            await self.app(scope, receive, send)


def serve(
    make_page: Callable[[], gr.Blocks],
    host: str,
    port: int | None,
    share: bool = False,
    root_path: str | None = None,
) -> None:
    """Serve until interrupted. `root_path` is the app's URL prefix behind a reverse proxy.

    The settings are checked before `make_page` is called, because loading the user's runs is slow.
    """
    _validate_root_path(root_path, share)
    _check_can_listen(host, port)
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    torch.set_num_threads(max(1, count_process_cores() // DEFAULT_CONCURRENCY))
    page = make_page()
    url = launch(page, host, port, share, root_path)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up as Ctrl-C does
    print(f"randombody is running at {url} (Ctrl-C stops it)", flush=True)
    page.block_thread()


def launch(
    page: gr.Blocks, host: str, port: int | None, share: bool = False, root_path: str | None = None
) -> str:
    """Start the server on another thread and return its URL, which is public if `share` is set."""
    # Even with monitoring off, Gradio logs 10,000 requests and summarises them after each new one.
    os.environ["GRADIO_ANALYTICS_MAX_EVENTS"] = "1"
    os.environ["GRADIO_ANALYTICS_CACHE_FREQUENCY"] = "1000000"
    page.queue(
        api_open=False, max_size=MAX_QUEUE_SIZE, default_concurrency_limit=DEFAULT_CONCURRENCY
    )
    middleware = [
        Middleware(RequestBodyLimitMiddleware, max_body_size=MAX_BODY_BYTES),
        Middleware(BlockUnusedRoutes),
        Middleware(ExpireSessions, max_requests=MAX_IDLE_REQUESTS),
    ]
    _, local_url, public_url = page.launch(
        server_name=host,
        server_port=port,
        share=share,  # left unset, Gradio opens a tunnel from any hosted notebook
        root_path=root_path and root_path.rstrip("/"),
        **load_assets(),
        footer_links=["api"],
        app_kwargs={"middleware": middleware},
        state_session_capacity=MAX_SESSIONS,
        enable_monitoring=False,
        mcp_server=False,
        ssr_mode=False,
        run_history=False,
        quiet=True,
        prevent_thread_lock=True,
    )
    if share and not public_url:
        page.close(verbose=False)
        raise UserError("Could not open a public link. Check the connection, or leave out --share.")
    return str(public_url or local_url)


def _validate_root_path(root_path: str | None, share: bool) -> None:
    if root_path and not re.fullmatch(r"(/[\w~-][\w.~-]*)*/?", root_path, re.ASCII):
        raise UserError(f"--root-path must be a path such as /randombody, not {root_path!r}.")
    if root_path and share:
        raise UserError("--root-path is for a proxy of your own, and --share needs none. Drop one.")


def _check_can_listen(host: str, port: int | None) -> None:
    require_range("--port", port, 1, 65_535)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.getaddrinfo(host.strip("[]") or None, 0, family)
        socket.create_server((host.strip("[]"), port or 0), family=family).close()
    except (OSError, UnicodeError) as error:
        unknown_host = isinstance(error, socket.gaierror | UnicodeError)
        cause = "no such host" if unknown_host else str(error.args[-1]).partition(" (while")[0]
        raise UserError(
            f"Cannot listen on {host}:{port or 7860}: {cause}. Choose another --host or --port."
        ) from error
