"""What every request passes before a route sees it: the key, the limits, and a watch on its connection."""

import asyncio
import secrets
import uuid
from collections.abc import Sequence

from pydantic_core import from_json
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from braid.server.errors import ApiError

_OPEN_PATHS = ("/health", "/metrics", "/version")
GENERATING_PATHS = ("/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses")
_UPLOAD_SECONDS = 60


class Gate:
    def __init__(self, app: ASGIApp, api_keys: Sequence[str], max_body_bytes: int, max_requests: int) -> None:
        self._app, self._keys = app, [key.encode() for key in api_keys]
        self._max_body_bytes, self._max_requests, self._num_requests = max_body_bytes, max_requests, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers, path, has_started = Headers(scope=scope), scope["path"], False
        request_id = headers.get("x-request-id", "")[:200].strip() or uuid.uuid4().hex

        async def send_with_id(message: Message) -> None:
            nonlocal has_started
            if message["type"] == "http.response.start":
                has_started, MutableHeaders(scope=message)["x-request-id"] = True, request_id
            await send(message)

        is_counted = path in GENERATING_PATHS
        self._num_requests += is_counted
        try:
            if self._keys and path not in _OPEN_PATHS:
                self._check_key(headers)
            if is_counted and self._num_requests > self._max_requests:
                raise ApiError.unavailable(f"the queue is full: the server has {self._max_requests} requests already")
            await self._serve(scope, await self._read_body(scope, receive), receive, send_with_id)
        except ClientDisconnect:
            pass
        except Exception as error:
            response = ApiError.of(error).response(path)
            if not has_started:
                await response(scope, receive, send_with_id)
        finally:
            self._num_requests -= is_counted

    def _check_key(self, headers: Headers) -> None:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [token.strip() * (scheme.lower() == "bearer"), headers.get("x-api-key", "")]
        if not any(secrets.compare_digest(each.encode("latin-1"), key) for each in offered for key in self._keys):
            raise ApiError(
                401, "the API key is missing or wrong", code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"}
            )

    async def _read_body(self, scope: Scope, receive: Receive) -> bytes:
        request, body = Request(scope, receive), bytearray()
        too_large = ApiError(413, f"the body has more than {self._max_body_bytes:,} bytes (--max-body-bytes)")
        if int(request.headers.get("content-length", 0)) > self._max_body_bytes:
            raise too_large
        try:
            async with asyncio.timeout(_UPLOAD_SECONDS):
                async for piece in request.stream():
                    body += piece
                    if len(body) > self._max_body_bytes:
                        raise too_large
        except TimeoutError:
            raise ApiError(408, f"the body did not arrive within {_UPLOAD_SECONDS} seconds") from None
        body = body.removeprefix(b"\xef\xbb\xbf")
        if body:
            try:  # stricter than the routes' own reader: no NaN, no lone surrogate, and 200 levels at most
                from_json(body, allow_inf_nan=False, cache_strings=False)
            except ValueError as error:
                raise ApiError(400, f"the body is not valid JSON: {error}") from None
            if "origin" not in request.headers:  # curl need not name the type. A web page must, and so ask first.
                MutableHeaders(scope=scope)["content-type"] = "application/json"
        return bytes(body)

    async def _serve(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """Cancels the route if the client hangs up."""
        messages: asyncio.Queue[Message] = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": body})
        is_answered = False

        async def note_end(message: Message) -> None:
            nonlocal is_answered
            is_answered = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        route, hang_up = (
            asyncio.ensure_future(self._app(scope, messages.get, note_end)),
            asyncio.ensure_future(receive()),
        )
        try:
            await asyncio.wait((route, hang_up), return_when=asyncio.FIRST_COMPLETED)
            if route.done() or is_answered:
                await route
        finally:
            route.cancel()
            hang_up.cancel()
