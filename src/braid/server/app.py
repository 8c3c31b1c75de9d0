"""Puts the routes together, and runs them until a signal."""

import logging
import signal
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version

import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

from braid.errors import BraidError
from braid.server.errors import ApiError
from braid.server.gate import Gate
from braid.server.routes import anthropic, chat, completions, responses, utility
from braid.server.service import Service

logger = logging.getLogger("braid")

_BACKLOG = 2048  # connections that wait to be accepted
_KEEP_ALIVE_SECONDS = 75
_POLL_SECONDS = 0.2  # between the main thread's looks at the engine and the HTTP thread
_LAST_ERRORS_SECONDS = 2  # to send the errors of the requests that a shutdown cuts off


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How the server listens, and what it lets in."""

    max_body_bytes: int
    max_requests: int  # running and queued
    host: str = "127.0.0.1"
    port: int = 0
    api_keys: Sequence[str] = ()
    allowed_origins: Sequence[str] = ()
    shutdown_timeout: float = 0  # seconds that running requests get to finish in


async def _answer_error(request: Request, error: Exception) -> Response:
    return ApiError.of(error).response(request.url.path)


def create_app(settings: Settings) -> FastAPI:
    """Returns the application, which answers 503 until its `state.service` is set."""
    app = FastAPI(
        title="Braid",
        version=version("braid-llm"),
        docs_url=None,  # the pages that browse an API load remote scripts
        redoc_url=None,
        redirect_slashes=False,
    )
    app.state.service = None
    for module in (chat, completions, anthropic, responses, utility):
        app.include_router(module.router)
    for error_type in (RequestValidationError, HTTPException):
        app.add_exception_handler(error_type, _answer_error)
    app.add_middleware(
        Gate, api_keys=settings.api_keys, max_body_bytes=settings.max_body_bytes, max_requests=settings.max_requests
    )
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=settings.allowed_origins, allow_methods=["*"], allow_headers=["*"]
        )
    return app


def serve(settings: Settings, load: Callable[[], Service]) -> None:
    """Serves until a signal, and listens already while the model loads.

    HTTP has a thread of its own, and the main thread waits for signals. The first one lets running requests finish,
    and a second one ends them.
    """
    listener = _listen(settings.host, settings.port)
    app = create_app(settings)
    config = uvicorn.Config(app, log_config=None, access_log=False, ws="none", timeout_keep_alive=_KEEP_ALIVE_SECONDS)
    server = uvicorn.Server(config)
    http_thread = threading.Thread(target=server.run, args=([listener],), name="braid-http", daemon=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    http_thread.start()
    service = None
    try:
        service = load()
        app.state.service = service
        with suppress(KeyboardInterrupt):
            logger.info("serving %s at %s", ", ".join(service.names), _url(settings.host, listener))
            _watch(service, http_thread)
        server.should_exit = True
        logger.info("shutting down; running requests have %g seconds to finish", settings.shutdown_timeout)
        http_thread.join(settings.shutdown_timeout)
    finally:
        server.should_exit = True
        if service:
            service.close()  # what is still running gets an error
        http_thread.join(_LAST_ERRORS_SECONDS)


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if _is_ipv6(host) else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise BraidError(f"cannot listen on {host} port {port}: {cause}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it, so that no token waits
    return listener


def _is_ipv6(host: str) -> bool:
    return ":" in host


def _url(host: str, listener: socket.socket) -> str:
    port = listener.getsockname()[1]
    return f"http://[{host}]:{port}" if _is_ipv6(host) else f"http://{host}:{port}"


def _watch(service: Service, http_thread: threading.Thread) -> None:
    """Waits for the HTTP thread to end. If the engine fails, that is logged, and HTTP goes on to tell clients why."""
    while http_thread.is_alive() and not service.failure:
        time.sleep(_POLL_SECONDS)
    logger.error("%s", service.failure or "the HTTP server has stopped")
    while http_thread.is_alive():
        time.sleep(_POLL_SECONDS)
