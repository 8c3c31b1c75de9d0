"""POST /v1/completions"""

from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Annotated

from fastapi import APIRouter
from pydantic import Field
from starlette.responses import Response

from braid.config.outputs import Logprob, RequestOutput
from braid.frontend.prompts import Prompt
from braid.server.errors import ApiError
from braid.server.routes.openai_common import OpenAIBody, about_prompt, collect, envelope, finite, spell, stream, usage
from braid.server.service import Reply, Service
from braid.server.wire import Json, Many, NumLogprobs, Served, json_response

MAX_SEQUENCES = 1024  # prompts times n

router = APIRouter()


class CompletionBody(OpenAIBody):
    prompt: str | Many[int] | Many[str] | Many[Many[int]]
    echo: bool = False
    logprobs: NumLogprobs | None = None
    add_special_tokens: bool = True
    suffix: Annotated[str, Field(max_length=0)] = ""


def _logprobs(
    service: Service, tokens: Sequence[int], entries: Sequence[Mapping[int, Logprob] | None], offset: int
) -> tuple[Json, int]:
    """The four lists, and the offset after them."""
    offsets = []
    for token in tokens:
        offsets.append(offset)
        offset += sum(byte & 0xC0 != 0x80 for byte in service.token_bytes(token))  # the characters begun
    lists = {
        "tokens": [spell(service, token) for token in tokens],
        "token_logprobs": [each and finite(each[token]) for token, each in zip(tokens, entries, strict=True)],
        "top_logprobs": [
            {spell(service, token): finite(entry) for token, entry in each.items()} if each else None
            for each in entries
        ],
        "text_offset": offsets,
    }
    return lists, offset


async def _chunks(service: Service, body: CompletionBody, reply: Reply, only_echoes: bool) -> AsyncIterator[Json]:
    offsets: dict[int, int] = {}
    firsts: dict[str, RequestOutput] = {}  # only a request's first result has the prompt's logprobs
    async for number, _, reason, output, result in reply:
        first = firsts.setdefault(result.request_id, result)
        text, token_ids = ("", []) if only_echoes else (output.text, output.token_ids)
        choice: Json = {"index": number, "logprobs": None, "finish_reason": "length" if only_echoes else reason}
        choice |= {"token_ids": token_ids} if body.return_token_ids else {}
        entries: list[Mapping[int, Logprob] | None] = [*(output.logprobs or [])[: len(token_ids)]]
        if number not in offsets:
            choice |= about_prompt(body, first)
            if body.echo:
                text = (first.prompt or service.tokenizer.decode(first.prompt_token_ids)) + text
                token_ids, entries = first.prompt_token_ids + token_ids, [*(first.prompt_logprobs or []), *entries]
        offset = offsets.setdefault(number, 0)
        if body.logprobs is not None:
            choice["logprobs"], offsets[number] = _logprobs(service, token_ids, entries, offset)
        yield {"choices": [choice | {"text": text, "stop_reason": output.stop_reason}]}
    reply.num_output_tokens *= not only_echoes


@router.post("/v1/completions")
async def complete(body: CompletionBody, service: Served) -> Response:
    head = envelope("cmpl-", "text_completion", service.name(body.model))
    listed = (
        [body.prompt]
        if isinstance(body.prompt, str) or not body.prompt or isinstance(body.prompt[0], int)
        else body.prompt
    )
    if len(listed) * body.n > MAX_SEQUENCES:
        raise ApiError(400, f"the number of prompts times n is more than {MAX_SEQUENCES}", "prompt")
    sampling = body.sampling() | {"logprobs": body.logprobs}
    if only_echoes := body.echo and sampling.get("max_tokens") == 0:
        sampling["max_tokens"] = 1
    if body.echo and body.logprobs is not None:
        sampling["prompt_logprobs"] = max(body.logprobs, body.prompt_logprobs or 0)

    def prompts() -> list[Prompt]:
        return [
            {"cache_salt": body.cache_salt}
            | (
                {"prompt": each, "prompt_token_ids": service.reader.encode(each, body.add_special_tokens)}
                if isinstance(each, str)
                else {"prompt_token_ids": each}
            )
            for each in listed
        ]

    reply = await service.complete(prompts, sampling)
    chunks = _chunks(service, body, reply, only_echoes)
    if body.stream:
        return stream(chunks, head, body, reply)
    return json_response(head | await collect(chunks) | {"usage": usage(reply)})
