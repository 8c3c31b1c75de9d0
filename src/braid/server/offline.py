"""Answers the lines of a batch file through the server's own routes, with no socket."""

import asyncio
import json
from collections.abc import Mapping
from typing import Any

from pydantic_core import from_json
from starlette.types import Message

from braid.errors import BraidError, EngineError
from braid.server.app import Settings, create_app
from braid.server.gate import GENERATING_PATHS
from braid.server.service import Service
from braid.server.wire import Json, new_id

MAX_LINE_BYTES = 2**26
_IGNORED = ("model", "stream", "stream_options")  # a file may have been written for another service


class Offline:
    def __init__(self, service: Service) -> None:
        self._app = create_app(Settings(max_body_bytes=MAX_LINE_BYTES, max_requests=2**31))
        self._app.state.service = service

    async def answer(self, line: bytes, defaults: Mapping[str, Any]) -> Json:
        """A mistake in the line is the result's `error`. A failure of the engine is raised."""
        result: Json = {}
        try:
            given = _read(line)
            result = {key: given[key] for key in ("id", "custom_id") if key in given}
            is_batch_form = "body" in given
            path, body = _request(given)
            if path == "/v1/responses":  # the others take max_tokens
                defaults = {"max_output_tokens": defaults.get("max_tokens"), **defaults}
            own = {key: value for key, value in body.items() if value is not None and key not in _IGNORED}
            status, reply = await self._post(path, {**defaults, **own})
        except BraidError as error:
            return result | {"response": None, "error": {"code": "invalid_request", "message": str(error)}}
        if status >= 500:
            raise EngineError(reply["error"]["message"])
        failure = (
            None
            if status == 200
            else {"code": reply["error"].get("code") or "invalid_request", "message": reply["error"]["message"]}
        )
        if is_batch_form:
            result["id"] = new_id("batch_req_")
        elif not failure:
            first = reply["choices"][0]
            result |= {
                "text": first["text"] if "text" in first else first["message"]["content"],
                "finish_reason": first["finish_reason"],
            }
        return result | {
            "response": {"status_code": status, "request_id": reply.get("id"), "body": reply},
            "error": failure,
        }

    async def _post(self, path: str, body: Json) -> tuple[int, Json]:
        incoming, sent = asyncio.Queue[Message](), asyncio.Queue[Message]()
        incoming.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})
        scope = {"type": "http", "method": "POST", "path": path, "headers": [], "query_string": b""}
        await self._app(scope, incoming.get, sent.put)
        return sent.get_nowait()["status"], json.loads(sent.get_nowait()["body"])


def _read(line: bytes) -> Json:
    try:
        line.decode()
        given = from_json(line, allow_inf_nan=False)
    except UnicodeDecodeError:
        raise BraidError("the line is not UTF-8 text") from None
    except ValueError as error:
        raise BraidError(f"the line is not valid JSON: {str(error).replace('line 1 ', '')}") from None
    if isinstance(given, str):
        return {"prompt": given}
    if not isinstance(given, dict):
        raise BraidError("a line must be a JSON object or a string")
    return given


def _request(given: Json) -> tuple[str, Json]:
    if "body" in given:
        if (
            given.get("url") not in GENERATING_PATHS
            or given.get("method", "POST") != "POST"
            or not isinstance(given["body"], dict)
        ):
            raise BraidError(f"a request with a body must POST an object to the url {' or '.join(GENERATING_PATHS)}")
        return given["url"], given["body"]
    match [key for key in ("messages", "prompt", "prompt_token_ids") if given.get(key) is not None]:
        case ["messages"]:
            return "/v1/chat/completions", given
        case [key]:
            return "/v1/completions", given | {"prompt": given[key]}
    raise BraidError("a line must have exactly one of prompt, prompt_token_ids, messages and body")
