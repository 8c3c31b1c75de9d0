"""POST /v1/chat/completions"""

from collections import Counter
from collections.abc import AsyncIterator, Mapping
from typing import Annotated, Literal

from fastapi import APIRouter
from pydantic import Field
from starlette.responses import Response

from braid.config.outputs import Logprob
from braid.server.errors import ApiError
from braid.server.routes.openai_common import (
    OpenAIBody,
    about_prompt,
    collect,
    envelope,
    finite,
    merge,
    spell,
    stream,
    usage,
)
from braid.server.service import Chat, Reply, Service
from braid.server.wire import Body, Items, Json, NumLogprobs, Served, json_response, new_id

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
    """All that makes the prompt."""

    tools: Items[Tool] = Field([])
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: Json = Field({})
    chat_template: str | None = None
    reasoning_effort: str | None = None

    def chat(self, messages: list[Message], cache_salt: str | None = None) -> Chat:
        if self.chat_template is not None:
            raise ApiError(400, "a request cannot bring a chat_template; start the server with one", "chat_template")
        opens_reply = (
            not self.continue_final_message if self.add_generation_prompt is None else self.add_generation_prompt
        )
        return Chat(
            messages=[message.model_dump(exclude_none=True) for message in messages],
            tools=[tool.model_dump(exclude_none=True) for tool in self.tools],
            template_options={
                "add_generation_prompt": opens_reply,
                "continue_final_message": self.continue_final_message,
                "cache_salt": cache_salt,
            },
            variables=effort_variables(self.reasoning_effort) | self.chat_template_kwargs,
        )


class ChatBody(OpenAIBody, Conversation):
    messages: Annotated[Items[Message], Field(min_length=1)]
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: NumLogprobs = 0


def effort_variables(effort: str | None) -> Json:
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}


def _logprob(service: Service, token: int, entries: Mapping[int, Logprob], count: int) -> Json:
    def describe(each: int) -> Json:
        return {
            "token": spell(service, each),
            "logprob": finite(entries[each]),
            "bytes": list(service.token_bytes(each)),
        }

    best = sorted(entries, key=lambda each: entries[each].rank)[:count]
    return describe(token) | {"top_logprobs": list(map(describe, best))}


async def _chunks(service: Service, body: ChatBody, reply: Reply) -> AsyncIterator[Json]:
    num_calls: Counter[int] = Counter()
    async for number, parts, reason, output, result in reply:
        if number not in num_calls:
            opening = {
                "index": number,
                "delta": {"role": "assistant", "content": ""},
                "logprobs": None,
                "finish_reason": None,
            }
            yield {"choices": [opening]} | ({} if num_calls else about_prompt(body, result))
            num_calls[number] = 0
        delta: Json = {}
        for kind, text in parts:
            if kind == "call":
                call = {
                    "index": num_calls[number],
                    "id": new_id("call_"),
                    "type": "function",
                    "function": {"name": text, "arguments": ""},
                }
                delta.setdefault("tool_calls", []).append(call)
                num_calls[number] += 1
            elif kind == "arguments":
                calls = delta.setdefault("tool_calls", [{"index": num_calls[number] - 1}])
                merge(calls[-1], {"function": {"arguments": text}})
            else:
                merge(delta, {"content": text} if kind == "content" else {"reasoning_content": text, "reasoning": text})
        choice: Json = {"index": number, "delta": delta, "logprobs": None, "finish_reason": reason}
        if output.logprobs is not None:
            entries = zip(output.token_ids, output.logprobs, strict=True)
            choice["logprobs"] = {"content": [_logprob(service, *each, body.top_logprobs) for each in entries]}
        choice |= {"token_ids": output.token_ids} if body.return_token_ids else {}
        choice |= {"stop_reason": output.stop_reason} if reason else {}
        if delta or reason or body.logprobs or body.return_token_ids:
            yield {"choices": [choice]}


def _as_message(delta: Json) -> Json:
    calls: dict[int, Json] = {}
    for piece in delta.pop("tool_calls", []):
        merge(calls.setdefault(piece.pop("index"), {}), piece)
    return delta | {"content": delta["content"] or None, "tool_calls": list(calls.values())} if calls else delta


@router.post("/v1/chat/completions")
async def complete_chat(body: ChatBody, service: Served) -> Response:
    head = envelope("chatcmpl-", "chat.completion" + ".chunk" * body.stream, service.name(body.model))
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
    chat = body.chat(body.messages, body.cache_salt)
    chat.sampling = body.sampling() | {"logprobs": body.top_logprobs if body.logprobs else None}
    chat.is_parallel, choice = body.parallel_tool_calls, body.tool_choice
    chat.tool_choice, chat.tool_name = (
        ("required", choice.function.name) if isinstance(choice, Tool) else (choice, None)
    )
    reply = await service.chat(chat)
    if body.stream:
        return stream(_chunks(service, body, reply), head, body, reply)
    whole = await collect(_chunks(service, body, reply))
    for each in whole["choices"]:
        each["message"] = _as_message(each.pop("delta"))
    return json_response(head | whole | {"usage": usage(reply)})
