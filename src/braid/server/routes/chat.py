"""POST /v1/chat/completions"""

from collections.abc import AsyncIterator, Mapping
from typing import Annotated, Literal

from fastapi import APIRouter
from pydantic import Field
from starlette.responses import Response

from braid.config.outputs import CompletionOutput, Logprob
from braid.server.errors import ApiError
from braid.server.routes.openai_common import (
    OpenAIBody,
    collect,
    envelope,
    finite_logprob,
    merge,
    prompt_fields,
    spell,
    stream,
    usage,
)
from braid.server.service import Chat, Reply, Service
from braid.server.wire import Body, Items, Json, NumLogprobs, Served, json_response, new_id
from braid.text.call_parsers import Part

router = APIRouter()


class TextPart(Body):
    type: Literal["text"]
    text: str


class CalledFunction(Body):
    name: str
    arguments: str | Json = ""


class ToolCall(Body):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[TextPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Items[ToolCall] | None = None
    tool_call_id: str | None = None


class Function(Body):
    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    parameters: Json | None = None


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class Conversation(Body):
    """The fields that make a chat's prompt, besides its messages."""

    tools: Items[Tool] = Field([])
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: Json = Field({})
    chat_template: str | None = None
    reasoning_effort: str | None = None

    def chat(self, messages: list[Message], cache_salt: str | None = None) -> Chat:
        """Returns the request for these messages, with nothing yet about sampling or the choice of tools."""
        if self.chat_template is not None:
            raise ApiError(400, "a request cannot bring a chat_template; start the server with one", "chat_template")
        add_generation_prompt = self.add_generation_prompt
        if add_generation_prompt is None:
            add_generation_prompt = not self.continue_final_message
        return Chat(
            messages=[message.model_dump(exclude_none=True) for message in messages],
            tools=[tool.model_dump(exclude_none=True) for tool in self.tools],
            template_options={
                "add_generation_prompt": add_generation_prompt,
                "continue_final_message": self.continue_final_message,
                "cache_salt": cache_salt,
            },
            variables=effort_variables(self.reasoning_effort) | self.chat_template_kwargs,
        )


class ChatBody(OpenAIBody, Conversation):
    """A request for a chat completion."""

    messages: Annotated[Items[Message], Field(min_length=1)]
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: NumLogprobs = 0


def effort_variables(effort: str | None) -> Json:
    """Returns the template variables that stand for a reasoning effort."""
    if not effort:
        return {}
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"}


def _chat_of(body: ChatBody) -> Chat:
    """Translates the body into the service's request."""
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
    chat = body.chat(body.messages, body.cache_salt)
    chat.sampling = body.sampling() | {"logprobs": body.top_logprobs if body.logprobs else None}
    if chat.sampling.get("max_tokens") == 0:
        raise ApiError(400, "max_tokens must be at least 1", "max_tokens")
    chat.is_parallel = body.parallel_tool_calls
    if isinstance(body.tool_choice, Tool):
        chat.tool_choice = "required"
        chat.tool_name = body.tool_choice.function.name
    else:
        chat.tool_choice = body.tool_choice
    return chat


def _logprobs(service: Service, output: CompletionOutput, num_top: int) -> Json | None:
    """Returns the logprob of each new token, with those of the best tokens at its position."""
    if output.logprobs is None:
        return None
    content = []
    for token, entries in zip(output.token_ids, output.logprobs, strict=True):
        top = [_token_logprob(service, best, entries[best]) for best in _by_rank(entries)[:num_top]]
        content.append(_token_logprob(service, token, entries[token]) | {"top_logprobs": top})
    return {"content": content}


def _by_rank(entries: Mapping[int, Logprob]) -> list[int]:
    return sorted(entries, key=lambda token: entries[token].rank)


def _token_logprob(service: Service, token: int, entry: Logprob) -> Json:
    return {"token": spell(service, token), "logprob": finite_logprob(entry), "bytes": list(service.token_bytes(token))}


class _MessageWriter:
    """Writes the parts of one choice as deltas of its message, and numbers its tool calls."""

    def __init__(self) -> None:
        self._num_calls = 0

    def delta(self, parts: list[Part]) -> Json:
        delta: Json = {}
        for kind, text in parts:
            if kind == "content":
                merge(delta, {"content": text})
            elif kind == "reasoning":  # clients know it by either name
                merge(delta, {"reasoning_content": text, "reasoning": text})
            elif kind == "call":
                function = {"name": text, "arguments": ""}
                call = {"index": self._num_calls, "id": new_id("call_"), "type": "function", "function": function}
                delta.setdefault("tool_calls", []).append(call)
                self._num_calls += 1
            else:  # arguments belong to the last call, which an earlier delta may have begun
                calls = delta.setdefault("tool_calls", [{"index": self._num_calls - 1}])
                merge(calls[-1], {"function": {"arguments": text}})
        return delta


def _opening_choice(index: int) -> Json:
    return {"index": index, "delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}


async def _chunks(service: Service, body: ChatBody, reply: Reply) -> AsyncIterator[Json]:
    """Yields the reply's chunks. Each choice opens with its role, and the very first chunk describes the prompt."""
    writers: dict[int, _MessageWriter] = {}
    async for index, parts, finish_reason, output, result in reply:
        if index not in writers:
            opening: Json = {"choices": [_opening_choice(index)]}
            if not writers:
                opening |= prompt_fields(body, result)
            writers[index] = _MessageWriter()
            yield opening
        choice: Json = {
            "index": index,
            "delta": writers[index].delta(parts),
            "logprobs": _logprobs(service, output, body.top_logprobs),
            "finish_reason": finish_reason,
        }
        if body.return_token_ids:
            choice["token_ids"] = output.token_ids
        if finish_reason:
            choice["stop_reason"] = output.stop_reason
        if choice["delta"] or finish_reason or body.logprobs or body.return_token_ids:
            yield {"choices": [choice]}


def _as_message(delta: Json) -> Json:
    """Turns the merged deltas of a choice into its message, in which each call is in one piece."""
    calls: dict[int, Json] = {}
    for piece in delta.pop("tool_calls", []):
        index = piece.pop("index")
        merge(calls.setdefault(index, {}), piece)
    if not calls:
        return delta
    return delta | {"content": delta["content"] or None, "tool_calls": list(calls.values())}


@router.post("/v1/chat/completions")
async def complete_chat(body: ChatBody, service: Served) -> Response:
    """Answers a conversation."""
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    head = envelope("chatcmpl-", kind, service.name(body.model))
    reply = await service.chat(_chat_of(body))
    chunks = _chunks(service, body, reply)
    if body.stream:
        return stream(chunks, head, body, reply)
    whole = await collect(chunks)
    for choice in whole["choices"]:
        choice["message"] = _as_message(choice.pop("delta"))
    return json_response(head | whole | {"usage": usage(reply)})
