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


@dataclass(frozen=True, kw_only=True)
class Settings:
    max_body_bytes: int
    max_requests: int  # running and queued
    host: str = "127.0.0.1"
    port: int = 0
    api_keys: Sequence[str] = ()
    allowed_origins: Sequence[str] = ()
    shutdown_timeout: float = 0


async def _answer_error(request: Request, error: Exception) -> Response:
    return ApiError.of(error).response(request.url.path)


def create_app(settings: Settings) -> FastAPI:
    """It answers 503 until `state.service` is set. The pages that browse an API are off: they load remote scripts."""
    app = FastAPI(title="Braid", version=version("braid-llm"), docs_url=None, redoc_url=None, redirect_slashes=False)
    app.state.service = None
    for module in (chat, completions, anthropic, responses, utility):
        app.include_router(module.router)
    for kind in (RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _answer_error)
    app.add_middleware(Gate, settings.api_keys, settings.max_body_bytes, settings.max_requests)
    if settings.allowed_origins:
        app.add_middleware(CORSMiddleware, settings.allowed_origins, ["*"], ["*"])
    return app


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except (OSError, TypeError, UnicodeError) as error:
        raise BraidError(f"cannot listen on {host} port {port}: {getattr(error, 'strerror', None) or error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it, so that no token waits
    return listener


def serve(settings: Settings, load: Callable[[], Service]) -> None:
    """Listens while the model loads. A signal lets running requests finish, and a second one ends them."""
    listener, app = _listen(settings.host, settings.port), create_app(settings)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, ws="none", timeout_keep_alive=75))
    thread = threading.Thread(target=server.run, args=([listener],), name="braid-http", daemon=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    thread.start()
    service = None
    try:
        app.state.service = service = load()
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        with suppress(KeyboardInterrupt):
            logger.info("serving %s at http://%s:%d", ", ".join(service.names), host, listener.getsockname()[1])
            while thread.is_alive() and not service.failure:
                time.sleep(0.2)
            logger.error("%s", service.failure or "the HTTP server has stopped")
            while thread.is_alive():  # to tell clients why
                time.sleep(0.2)
        server.should_exit = True
        logger.info("shutting down; running requests have %g seconds to finish", settings.shutdown_timeout)
        thread.join(settings.shutdown_timeout)
    finally:
        server.should_exit = True
        if service:
            service.close()  # what is still running gets an error
        thread.join(2)
