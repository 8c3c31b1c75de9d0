"""What OpenAI's two completion routes share."""

import time
from collections.abc import AsyncIterator, Mapping
from typing import Annotated

from pydantic import Field, field_validator
from starlette.responses import Response

from braid.config.outputs import Logprob, RequestOutput
from braid.server.errors import ApiError
from braid.server.service import Reply, Service
from braid.server.wire import (
    MAX_CHOICES,
    MAX_ITEMS,
    Body,
    EventStream,
    Format,
    Int,
    Json,
    NumLogprobs,
    SamplingBody,
    Stop,
    Stops,
    event,
    new_id,
)


class StreamOptions(Body):
    include_usage: bool = False


class OpenAIBody(SamplingBody):
    n: Annotated[Int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Int | None = None
    max_completion_tokens: Int | None = None
    min_tokens: Int | None = None
    stop: Stop | Stops | None = None
    stop_token_ids: Annotated[list[Int], Field(max_length=1024)] | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    logit_bias: (
        dict[Annotated[str, Field(pattern=r"^-?[0-9]{1,10}$")], Annotated[float, Field(ge=-100, le=100)]] | None
    ) = None
    prompt_logprobs: NumLogprobs | None = None
    response_format: Format | None = None
    structured_outputs: Json | None = None
    return_token_ids: bool = False
    stream_options: StreamOptions = StreamOptions()

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _refuse_many(cls, given: object) -> object:
        if isinstance(given, dict) and len(given) > MAX_ITEMS:
            raise ValueError(f"there are more than {MAX_ITEMS} entries")
        return given

    def sampling(self) -> Json:
        names = OpenAIBody.model_fields.keys() - SamplingBody.model_fields.keys()
        names -= {"max_completion_tokens", "response_format", "return_token_ids", "stream_options"}
        fields = super().sampling() | self.model_dump(include=names, exclude_none=True)
        fields["stop"] = [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop or []) if stop]
        fields["logit_bias"] = {int(token): bias for token, bias in (self.logit_bias or {}).items()}
        if self.max_completion_tokens is not None:
            fields["max_tokens"] = self.max_completion_tokens
        format = self.response_format.sampling() if self.response_format else {}
        if format and self.structured_outputs is not None:
            raise ApiError(400, "give response_format or structured_outputs, not both", "structured_outputs")
        return fields | format


def spell(service: Service, token: int) -> str:
    """Different for each token of a position: one that is part of a character is given as its bytes."""
    spelling = service.token_bytes(token)
    try:
        return spelling.decode() or f"token_id:{token}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def finite(entry: Logprob) -> float:
    return max(entry.logprob, -9999.0)


def about_prompt(body: OpenAIBody, result: RequestOutput) -> Json:
    """vLLM's extensions, from a request's first result."""

    def describe(entries: Mapping[int, Logprob] | None) -> Json | None:
        fields = {
            str(token): {"logprob": finite(each), "rank": each.rank, "decoded_token": each.decoded_token}
            for token, each in (entries or {}).items()
        }
        return fields or None

    fields: Json = {"prompt_token_ids": result.prompt_token_ids} if body.return_token_ids else {}
    if body.prompt_logprobs is not None:
        fields["prompt_logprobs"] = list(map(describe, result.prompt_logprobs or []))
    return fields


def envelope(prefix: str, kind: str, model: str) -> Json:
    return {"id": new_id(prefix), "object": kind, "created": int(time.time()), "model": model}


def usage(reply: Reply) -> Json:
    return {
        "prompt_tokens": reply.num_prompt_tokens,
        "completion_tokens": reply.num_output_tokens,
        "total_tokens": reply.num_prompt_tokens + reply.num_output_tokens,
        "prompt_tokens_details": {"cached_tokens": reply.num_cached_tokens},
    }


def merge(whole: Json, piece: Json) -> None:
    """Adds a streamed piece to what came before, as a client does. An unstreamed reply is made this way."""
    for key, value in piece.items():
        if whole.get(key) is None or not isinstance(value, str | list | dict) or key == "finish_reason":
            whole[key] = whole.get(key) if value is None else value
        elif isinstance(value, dict):
            merge(whole[key], value)
        else:
            whole[key] += value


def stream(chunks: AsyncIterator[Json], head: Json, body: OpenAIBody, reply: Reply) -> Response:
    async def events() -> AsyncIterator[str]:
        async for chunk in chunks:
            yield event(head | chunk)
        if body.stream_options.include_usage:
            yield event(head | {"choices": [], "usage": usage(reply)})
        yield "data: [DONE]\n\n"

    return EventStream(events(), lambda error: event(error.body("")) + "data: [DONE]\n\n")


async def collect(chunks: AsyncIterator[Json]) -> Json:
    whole: Json = {}
    choices: dict[int, Json] = {}
    async for chunk in chunks:
        for choice in chunk.pop("choices"):
            merge(choices.setdefault(choice["index"], {}), choice)
        whole |= chunk
    return whole | {"choices": [choices[index] for index in sorted(choices)]}
