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

MAX_CHOICES, MAX_LOGPROBS, MAX_STOPS, MAX_STOP_CHARACTERS = 128, 20, 64, 1000
MAX_ITEMS = 2**14  # messages, parts of one, tools or biases
_PING_SECONDS = 10

Json = dict[str, Any]
_Item = TypeVar("_Item")
# Checking stops at a list's first mistake: a million of them would take seconds to describe.
Many = Annotated[list[_Item], Field(fail_fast=True)]
Items = Annotated[list[_Item], Field(max_length=MAX_ITEMS, fail_fast=True)]
Int = Annotated[
    int, BeforeValidator(lambda value: int(value) if isinstance(value, float) and value.is_integer() else value)
]
NumLogprobs = Annotated[Int, Field(ge=0, le=MAX_LOGPROBS)]
Stop = Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]
Stops = Annotated[list[Stop], Field(max_length=MAX_STOPS)]


async def _service(request: Request) -> Service:
    service: Service | None = request.app.state.service
    if service is None or service.failure:
        raise ApiError.unavailable(service.failure if service else "the model is loading")
    return service


Served = Annotated[Service, Depends(_service)]


class Body(BaseModel):
    """Unknown fields are ignored, and null means unset."""

    model_config = ConfigDict(strict=True, protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class SamplingBody(Body):
    """Fields with the names of `SamplingParams`, which checks their ranges."""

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
        names = SamplingBody.model_fields.keys() - {"model", "stream", "cache_salt"}
        return self.model_dump(include=names, exclude_none=True)


class JsonSchemaFormat(Body):
    json_schema: Json = Field({}, alias="schema")


class Format(JsonSchemaFormat):
    """The schema is beside the type, except in chat, where it is one level down."""

    type: Literal["text", "json_object", "json_schema"]
    nested: JsonSchemaFormat | None = Field(None, alias="json_schema")

    def sampling(self) -> Json:
        holder = self.nested or self
        if self.type == "json_schema" and "json_schema" not in holder.model_fields_set:
            raise ApiError(400, "a format of the type json_schema needs a schema", "response_format")
        if self.type == "text":
            return {}
        return {"structured_outputs": {"json": holder.json_schema or {"type": "object"}}}


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex[:24]


def encode(data: Any) -> str:
    return json.dumps(data, separators=(",", ":"))


def event(data: Mapping[str, Any], is_named: bool = False) -> str:
    return (f"event: {data['type']}\n" if is_named else "") + f"data: {encode(data)}\n\n"


def json_response(data: Any) -> Response:
    return Response(encode(data), media_type="application/json")


class EventStream(Response):
    """Sends comments while there is nothing else to send, and ends with an error event if its events fail."""

    def __init__(self, events: AsyncIterator[str], on_error: Callable[[ApiError], str]) -> None:
        self.status_code, self.background, self._events, self._on_error = 200, None, events, on_error
        self.init_headers({"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(text: str, is_last: bool = False) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": not is_last})

        async def ping() -> None:
            while True:
                await asyncio.sleep(_PING_SECONDS)
                await write(": ping\n\n")

        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        pinger, ending = asyncio.create_task(ping()), ""
        try:
            async for text in self._events:
                await write(text)
        except Exception as error:
            ending = self._on_error(ApiError.of(error))
        finally:
            pinger.cancel()
        await write(ending, is_last=True)
