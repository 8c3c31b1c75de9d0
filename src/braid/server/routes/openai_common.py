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

_MAX_STOP_TOKENS = 1024
_LOWEST_LOGPROB = -9999.0  # stands for minus infinity, which JSON cannot spell
_END_OF_STREAM = "data: [DONE]\n\n"

_TokenIdText = Annotated[str, Field(pattern=r"^-?[0-9]{1,10}$")]
_Bias = Annotated[float, Field(ge=-100, le=100)]


class StreamOptions(Body):
    include_usage: bool = False


class OpenAIBody(SamplingBody):
    """The fields that completions and chat completions share."""

    n: Annotated[Int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Int | None = None
    max_completion_tokens: Int | None = None
    min_tokens: Int | None = None
    stop: Stop | Stops | None = None
    stop_token_ids: Annotated[list[Int], Field(max_length=_MAX_STOP_TOKENS)] | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    logit_bias: dict[_TokenIdText, _Bias] | None = None
    prompt_logprobs: NumLogprobs | None = None
    response_format: Format | None = None
    structured_outputs: Json | None = None
    return_token_ids: bool = False
    stream_options: StreamOptions = StreamOptions()

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _refuse_many_biases(cls, given: object) -> object:
        """Refuses a huge object before each of its entries is checked."""
        if isinstance(given, dict) and len(given) > MAX_ITEMS:
            raise ValueError(f"there are more than {MAX_ITEMS} entries")
        return given

    def sampling(self) -> Json:
        """Returns the fields of `SamplingParams` that the request sets."""
        names = OpenAIBody.model_fields.keys() - SamplingBody.model_fields.keys()
        names -= {"max_completion_tokens", "response_format", "return_token_ids", "stream_options"}
        fields = super().sampling() | self.model_dump(include=names, exclude_none=True)
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        fields["stop"] = [stop for stop in stops or [] if stop]
        fields["logit_bias"] = {int(token): bias for token, bias in (self.logit_bias or {}).items()}
        if self.max_completion_tokens is not None:
            fields["max_tokens"] = self.max_completion_tokens
        if self.response_format is not None:
            format_fields = self.response_format.sampling()
            if format_fields and self.structured_outputs is not None:
                raise ApiError(400, "give response_format or structured_outputs, not both", "structured_outputs")
            fields |= format_fields
        return fields


def spell(service: Service, token: int) -> str:
    """Returns a token's text for a table of logprobs.

    The tokens of one position must differ in it, so one that is part of a character is spelled as its bytes, and one
    with no text as its id.
    """
    token_bytes = service.token_bytes(token)
    try:
        return token_bytes.decode() or f"token_id:{token}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token_bytes)


def finite_logprob(entry: Logprob) -> float:
    return max(entry.logprob, _LOWEST_LOGPROB)


def prompt_fields(body: OpenAIBody, result: RequestOutput) -> Json:
    """Returns the fields with which vLLM describes the prompt, from a request's first result."""
    fields: Json = {}
    if body.return_token_ids:
        fields["prompt_token_ids"] = result.prompt_token_ids
    if body.prompt_logprobs is not None:
        fields["prompt_logprobs"] = [_prompt_position(entries) for entries in result.prompt_logprobs or []]
    return fields


def _prompt_position(entries: Mapping[int, Logprob] | None) -> Json | None:
    """Returns the logprobs at one position of the prompt, by token id. The first position has none."""
    if not entries:
        return None
    return {
        str(token): {"logprob": finite_logprob(entry), "rank": entry.rank, "decoded_token": entry.decoded_token}
        for token, entry in entries.items()
    }


def envelope(id_prefix: str, kind: str, model: str) -> Json:
    """Returns the fields that open a reply, and every chunk of a streamed one."""
    return {"id": new_id(id_prefix), "object": kind, "created": int(time.time()), "model": model}


def usage(reply: Reply) -> Json:
    """Returns the counts of tokens, which are final once the reply has been read."""
    return {
        "prompt_tokens": reply.num_prompt_tokens,
        "completion_tokens": reply.num_output_tokens,
        "total_tokens": reply.num_prompt_tokens + reply.num_output_tokens,
        "prompt_tokens_details": {"cached_tokens": reply.num_cached_tokens},
    }


def merge(whole: Json, piece: Json) -> None:
    """Adds a streamed piece to what came before, as a client does. An unstreamed reply is made this way.

    Texts and lists grow, objects are merged key by key, and any other value that is not null replaces the last.
    """
    for key, value in piece.items():
        if value is None:
            whole.setdefault(key, None)
        elif whole.get(key) is None or key == "finish_reason":
            whole[key] = value
        elif isinstance(value, dict):
            merge(whole[key], value)
        elif isinstance(value, str | list):
            whole[key] += value
        else:
            whole[key] = value


def stream(chunks: AsyncIterator[Json], head: Json, body: OpenAIBody, reply: Reply) -> Response:
    """Returns a response that sends each chunk as an event, with the fields of `head`."""

    async def events() -> AsyncIterator[str]:
        async for chunk in chunks:
            yield event(head | chunk)
        if body.stream_options.include_usage:
            yield event(head | {"choices": [], "usage": usage(reply)})
        yield _END_OF_STREAM

    def error_events(error: ApiError) -> str:
        return event(error.body(path="")) + _END_OF_STREAM

    return EventStream(events(), error_events)


async def collect(chunks: AsyncIterator[Json]) -> Json:
    """Merges all the chunks into one object, with its choices in order."""
    whole: Json = {}
    choices: dict[int, Json] = {}
    async for chunk in chunks:
        for choice in chunk.pop("choices"):
            merge(choices.setdefault(choice["index"], {}), choice)
        whole |= chunk
    return whole | {"choices": [choices[index] for index in sorted(choices)]}
