"""POST /v1/completions"""

from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Annotated, cast

from fastapi import APIRouter
from pydantic import Field, model_validator
from starlette.responses import Response

from braid.config.outputs import Logprob, RequestOutput
from braid.frontend.prompts import Prompt
from braid.server.errors import ApiError
from braid.server.routes.openai_common import (
    OpenAIBody,
    collect,
    envelope,
    finite_logprob,
    prompt_fields,
    spell,
    stream,
    usage,
)
from braid.server.service import Reply, Service
from braid.server.wire import Json, Many, NumLogprobs, Served, json_response

MAX_SEQUENCES = 1024  # prompts times n

_Entries = Mapping[int, Logprob] | None  # the logprobs at one position; a prompt's first position has none

router = APIRouter()


class CompletionBody(OpenAIBody):
    """A request to continue one prompt or several, each given as text or as token ids."""

    prompt: str | Many[int] | Many[str] | Many[Many[int]]
    echo: bool = False
    logprobs: NumLogprobs | None = None
    add_special_tokens: bool = True
    suffix: Annotated[str, Field(max_length=0)] = ""

    @model_validator(mode="before")
    @classmethod
    def _refuse_prompt_embeds(cls, given: object) -> object:
        """Refuses vLLM's field for a pickled tensor, since to ignore it would be to answer another prompt.

        This runs before the fields are checked, because such a request may have no `prompt`.
        """
        if isinstance(given, dict) and given.get("prompt_embeds") is not None:
            raise ApiError(400, "a request cannot bring prompt_embeds; give prompt as text or tokens", "prompt_embeds")
        return given


def _listed_prompts(body: CompletionBody) -> Sequence[str | list[int]]:
    """Returns the prompts as a list. An empty list counts as one prompt with no tokens."""
    given = body.prompt
    if isinstance(given, str):
        return [given]
    if not given or isinstance(given[0], int):
        return [cast(list[int], given)]
    return given


def _tokenized(service: Service, body: CompletionBody, prompt: str | list[int]) -> Prompt:
    if isinstance(prompt, str):
        token_ids = service.reader.encode(prompt, body.add_special_tokens)
        return {"cache_salt": body.cache_salt, "prompt": prompt, "prompt_token_ids": token_ids}
    return {"cache_salt": body.cache_salt, "prompt_token_ids": prompt}


def _only_echoes(body: CompletionBody) -> bool:
    """Returns whether the request asks for its prompt and no more. The engine draws one token, which is dropped."""
    return body.echo and body.sampling().get("max_tokens") == 0


def _sampling(body: CompletionBody) -> Json:
    """Returns the fields of `SamplingParams`, with what an echo needs."""
    sampling = body.sampling() | {"logprobs": body.logprobs}
    if _only_echoes(body):
        sampling["max_tokens"] = 1
    if body.echo and body.logprobs is not None:
        sampling["prompt_logprobs"] = max(body.logprobs, body.prompt_logprobs or 0)
    return sampling


def _num_characters_begun(utf8: bytes) -> int:
    """Counts the bytes that do not continue a character. Those that do are 10xxxxxx."""
    return sum(byte >> 6 != 0b10 for byte in utf8)


def _logprobs(service: Service, tokens: Sequence[int], entries: Sequence[_Entries], offset: int) -> tuple[Json, int]:
    """Returns OpenAI's four lists for tokens whose text starts at `offset`, and the offset after that text."""
    lists: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
    for token, at_position in zip(tokens, entries, strict=True):
        own = None
        top = None
        if at_position:
            own = finite_logprob(at_position[token])
            top = {spell(service, other): finite_logprob(entry) for other, entry in at_position.items()}
        lists["tokens"].append(spell(service, token))
        lists["token_logprobs"].append(own)
        lists["top_logprobs"].append(top)
        lists["text_offset"].append(offset)
        offset += _num_characters_begun(service.token_bytes(token))
    return lists, offset


async def _chunks(service: Service, body: CompletionBody, reply: Reply, only_echoes: bool) -> AsyncIterator[Json]:
    """Yields the reply's chunks. The first one of each choice describes the prompt, and echoes it if asked to."""
    text_offsets: dict[int, int] = {}  # of the choices that have begun
    first_results: dict[str, RequestOutput] = {}  # only a request's first result has the prompt's logprobs
    async for index, _, finish_reason, output, result in reply:
        first = first_results.setdefault(result.request_id, result)
        text = ""
        token_ids: list[int] = []
        entries: list[_Entries] = []
        if only_echoes:
            finish_reason = "length"
        else:
            text = output.text
            token_ids = output.token_ids
            entries += output.logprobs or []
        choice: Json = {"index": index, "logprobs": None, "finish_reason": finish_reason}
        if body.return_token_ids:
            choice["token_ids"] = token_ids
        if index not in text_offsets:
            text_offsets[index] = 0
            choice |= prompt_fields(body, first)
            if body.echo:
                text = (first.prompt or service.tokenizer.decode(first.prompt_token_ids)) + text
                token_ids = first.prompt_token_ids + token_ids
                entries = [*(first.prompt_logprobs or []), *entries]
        if body.logprobs is not None:
            choice["logprobs"], text_offsets[index] = _logprobs(service, token_ids, entries, text_offsets[index])
        yield {"choices": [choice | {"text": text, "stop_reason": output.stop_reason}]}
    if only_echoes:
        reply.num_output_tokens = 0


@router.post("/v1/completions")
async def complete(body: CompletionBody, service: Served) -> Response:
    """Continues the prompts."""
    head = envelope("cmpl-", "text_completion", service.name(body.model))
    listed = _listed_prompts(body)
    if len(listed) * body.n > MAX_SEQUENCES:
        raise ApiError(400, f"the number of prompts times n is more than {MAX_SEQUENCES}", "prompt")

    def prompts() -> list[Prompt]:
        return [_tokenized(service, body, prompt) for prompt in listed]

    reply = await service.complete(prompts, _sampling(body))
    chunks = _chunks(service, body, reply, only_echoes=_only_echoes(body))
    if body.stream:
        return stream(chunks, head, body, reply)
    whole = await collect(chunks)
    return json_response(head | whole | {"usage": usage(reply)})
