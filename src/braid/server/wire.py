"""What the protocols share: the base of their bodies, OpenAI's sampling fields, and event streams."""

import asyncio
import json
import uuid
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Annotated, Any, Literal, TypeVar

from fastapi import Depends, Request
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from braid.server.errors import ApiError
from braid.server.service import Service

MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1000
MAX_ITEMS = 2**14  # messages, parts of one, tools or biases
PING_SECONDS = 10
_ID_DIGITS = 24


def _whole_float_as_int(value: Any) -> Any:
    """Accepts 3.0 for 3, as clients in languages with one type of number send it."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value


Json = dict[str, Any]
_Item = TypeVar("_Item")
# Checking stops at a list's first mistake: a million of them would take seconds to describe.
Many = Annotated[list[_Item], Field(fail_fast=True)]
Items = Annotated[list[_Item], Field(max_length=MAX_ITEMS, fail_fast=True)]
Int = Annotated[int, BeforeValidator(_whole_float_as_int)]
NumLogprobs = Annotated[Int, Field(ge=0, le=MAX_LOGPROBS)]
Stop = Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]
Stops = Annotated[list[Stop], Field(max_length=MAX_STOPS)]


def check_service(service: Service | None) -> Service:
    """Returns the service if it can take a request, and otherwise raises a 503 that says why."""
    if service is None:
        raise ApiError.unavailable("the model is loading")
    if failure := service.failure:
        raise ApiError.unavailable(failure)
    return service


async def _service_of(request: Request) -> Service:
    return check_service(request.app.state.service)


Served = Annotated[Service, Depends(_service_of)]  # a route's parameter of this type gets the service


class Body(BaseModel):
    """The base of all request bodies. Unknown fields are ignored, and null means unset."""

    model_config = ConfigDict(strict=True, protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if value is not None}


class SamplingBody(Body):
    """The fields that all generating routes have. `SamplingParams` checks the ranges of those that it shares."""

    model: str | None = None
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: Int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: Int | None = None
    ignore_eos: bool | None = None
    cache_salt: str | None = None

    def sampling(self) -> Json:
        """Returns the fields of `SamplingParams` that the body sets."""
        names = SamplingBody.model_fields.keys() - {"model", "stream", "cache_salt"}
        return self.model_dump(include=names, exclude_none=True)


class JsonSchemaFormat(Body):
    """An object with a JSON schema under the key "schema"."""

    json_schema: Json = Field({}, alias="schema")


class Format(JsonSchemaFormat):
    """The format that an answer must have. Its schema is beside the type, or in chat one level down."""

    type: Literal["text", "json_object", "json_schema"]
    nested: JsonSchemaFormat | None = Field(None, alias="json_schema")

    def sampling(self) -> Json:
        """Returns the fields of `SamplingParams` that enforce the format."""
        holder = self.nested or self
        if self.type == "json_schema" and "json_schema" not in holder.model_fields_set:
            raise ApiError(400, "a format of the type json_schema needs a schema", "response_format")
        if self.type == "text":
            return {}
        return {"structured_outputs": {"json": holder.json_schema or {"type": "object"}}}


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex[:_ID_DIGITS]


def encode(data: Any) -> str:
    """Returns compact JSON."""
    return json.dumps(data, separators=(",", ":"))


def event(data: Mapping[str, Any], is_named: bool = False) -> str:
    """Returns a server-sent event. A named one takes its name from the data's "type"."""
    text = f"data: {encode(data)}\n\n"
    if is_named:
        return f"event: {data['type']}\n{text}"
    return text


def json_response(data: Any) -> Response:
    return Response(encode(data), media_type="application/json")


class EventStream(Response):
    """A response of server-sent events. Comments keep it alive, and an error event ends it if its events fail."""

    def __init__(self, events: AsyncIterator[str], on_error: Callable[[ApiError], str]) -> None:
        self.status_code = 200
        self.background = None
        self._events = events
        self._on_error = on_error  # writes an error as the protocol's last events
        self.init_headers({"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(text: str, is_last: bool = False) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": not is_last})

        async def ping() -> None:
            while True:
                await asyncio.sleep(PING_SECONDS)
                await write(": ping\n\n")

        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        pinger = asyncio.create_task(ping())
        ending = ""
        try:
            async for text in self._events:
                await write(text)
        except Exception as error:
            ending = self._on_error(ApiError.of(error))
        finally:
            pinger.cancel()
        await write(ending, is_last=True)
