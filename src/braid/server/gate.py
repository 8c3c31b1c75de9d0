"""What every request passes before a route sees it: the key, the limits, and a watch on its connection."""

import asyncio
import codecs
import secrets
import uuid
from collections.abc import Sequence

from pydantic_core import from_json
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from braid.server.errors import ApiError

_OPEN_PATHS = ("/health", "/metrics", "/version")  # these need no key
_GENERATING_PATHS = ("/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses")
_UPLOAD_SECONDS = 60
_MAX_REQUEST_ID_CHARACTERS = 200


def check_body_size(num_bytes: int, max_body_bytes: int) -> None:
    if num_bytes > max_body_bytes:
        raise ApiError(413, f"the body has more than {max_body_bytes:,} bytes (--max-body-bytes)")


def check_body_json(body: bytes) -> None:
    """Refuses what FastAPI's own reader would let through: NaN, lone surrogates, and more than 200 levels."""
    try:
        from_json(body, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None


class _Sender:
    """Passes a response on to the client with the request's id, and notes how far it has come."""

    def __init__(self, send: Send, request_id: str) -> None:
        self._send = send
        self._request_id = request_id
        self.has_started = False
        self.has_ended = False

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.has_started = True
            MutableHeaders(scope=message)["x-request-id"] = self._request_id
        elif message["type"] == "http.response.body":
            self.has_ended = not message.get("more_body")
        await self._send(message)


class Gate:
    """The ASGI middleware in front of all routes. It answers any exception with an error in the client's form."""

    def __init__(self, app: ASGIApp, *, api_keys: Sequence[str], max_body_bytes: int, max_requests: int) -> None:
        self._app = app
        self._keys = [key.encode() for key in api_keys]
        self._max_body_bytes = max_body_bytes
        self._max_requests = max_requests
        self._num_requests = 0  # to the generating paths, from their arrival to their end

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        path = scope["path"]
        given_id = headers.get("x-request-id", "")[:_MAX_REQUEST_ID_CHARACTERS].strip()
        sender = _Sender(send, given_id or uuid.uuid4().hex)
        is_generating = path in _GENERATING_PATHS
        if is_generating:
            self._num_requests += 1
        try:
            if self._keys and path not in _OPEN_PATHS:
                self._check_key(headers)
            if is_generating and self._num_requests > self._max_requests:
                raise ApiError.unavailable(f"the queue is full: the server has {self._max_requests} requests already")
            body = await self._read_body(scope, receive)
            await self._run_route(scope, body, receive, sender)
        except ClientDisconnect:
            pass
        except Exception as error:
            response = ApiError.of(error).response(path)  # logs an unexpected error, even if it is too late to answer
            if not sender.has_started:
                await response(scope, receive, sender)
        finally:
            if is_generating:
                self._num_requests -= 1

    def _check_key(self, headers: Headers) -> None:
        """Accepts a key as OpenAI's clients send it, or as Anthropic's do."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        bearer_token = token.strip() if scheme.lower() == "bearer" else ""
        for offered in (bearer_token, headers.get("x-api-key", "")):
            if any(secrets.compare_digest(offered.encode("latin-1"), key) for key in self._keys):
                return
        raise ApiError(
            401, "the API key is missing or wrong", code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"}
        )

    async def _read_body(self, scope: Scope, receive: Receive) -> bytes:
        """Returns the whole body, which is empty or valid JSON."""
        request = Request(scope, receive)
        check_body_size(int(request.headers.get("content-length", 0)), self._max_body_bytes)
        received = bytearray()
        try:
            async with asyncio.timeout(_UPLOAD_SECONDS):
                async for piece in request.stream():
                    received += piece
                    check_body_size(len(received), self._max_body_bytes)
        except TimeoutError:
            raise ApiError(408, f"the body did not arrive within {_UPLOAD_SECONDS} seconds") from None
        body = bytes(received).removeprefix(codecs.BOM_UTF8)
        if body:
            check_body_json(body)
            # curl need not name the type. A web page must, which makes its browser ask for permission first.
            if "origin" not in request.headers:
                MutableHeaders(scope=scope)["content-type"] = "application/json"
        return body

    async def _run_route(self, scope: Scope, body: bytes, receive: Receive, sender: _Sender) -> None:
        """Runs the route in a task of its own, and cancels that if the client hangs up."""
        messages: asyncio.Queue[Message] = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": body})
        route = asyncio.ensure_future(self._app(scope, messages.get, sender))
        hang_up = asyncio.ensure_future(receive())  # after the body, only the connection's end can come
        try:
            await asyncio.wait((route, hang_up), return_when=asyncio.FIRST_COMPLETED)
            if route.done() or sender.has_ended:
                await route
        finally:
            route.cancel()
            hang_up.cancel()
