"""POST /v1/responses, with no state kept between requests."""

import itertools
import time
from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Any, Literal

from fastapi import APIRouter
from pydantic import BeforeValidator, Field
from starlette.responses import Response

from braid.server.errors import ApiError
from braid.server.routes.blocks import Block, Blocks, Change
from braid.server.routes.chat import effort_variables
from braid.server.service import Chat, Reply
from braid.server.wire import (
    Body,
    EventStream,
    Format,
    Int,
    Items,
    Json,
    SamplingBody,
    Served,
    event,
    json_response,
    new_id,
)

# The fields of a request that its response repeats.
_REPEATED_FIELDS = {"instructions", "max_output_tokens", "parallel_tool_calls", "temperature", "tool_choice", "top_p"}

_Event = tuple[str, Json]  # its type, without "response.", and its other fields

router = APIRouter()


class Text(Body):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class MessageItem(Body):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Items[Text]


class ReasoningItem(Body):
    type: Literal["reasoning"]
    content: Items[Text] = Field([])
    summary: Items[Text] = Field([])


class CallItem(Body):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class CallOutputItem(Body):
    type: Literal["function_call_output"]
    call_id: str
    output: str | Items[Text]


def _with_type(item: Any) -> Any:
    """Gives an item that has no type that of a message."""
    if isinstance(item, dict) and not item.get("type"):
        return {**item, "type": "message"}
    return item


Item = Annotated[
    MessageItem | ReasoningItem | CallItem | CallOutputItem, Field(discriminator="type"), BeforeValidator(_with_type)
]


class ResponsesTool(Body):
    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None


class NamedChoice(Body):
    type: Literal["function"]
    name: str


class TextConfig(Body):
    format: Format | None = None


class ReasoningConfig(Body):
    effort: str | None = None


class ResponsesBody(SamplingBody):
    """A request for a response, with the whole conversation as its input."""

    input: str | Annotated[Items[Item], Field(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Annotated[Int, Field(ge=1)] | None = None
    tools: Items[ResponsesTool] = Field([])
    tool_choice: Literal["none", "auto", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    chat_template_kwargs: Json = Field({})
    previous_response_id: str | None = None

    def functions(self) -> list[Json]:
        """Returns the tools that are functions. Those of other types run on OpenAI's servers, and are skipped."""
        return [tool.model_dump(exclude={"type"}, exclude_none=True) for tool in self.tools if tool.type == "function"]


def _joined(content: str | list[Text]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


def _messages(body: ResponsesBody) -> list[Json]:
    """Returns the input as chat messages. The assistant's reasoning, text and calls are items, but one message."""
    messages: list[Json] = []
    if body.instructions:
        messages.append({"role": "system", "content": body.instructions})
    if isinstance(body.input, str):
        return [*messages, {"role": "user", "content": body.input}]
    for item in body.input:
        if isinstance(item, CallOutputItem):
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _joined(item.output)})
        elif isinstance(item, MessageItem) and item.role != "assistant":
            messages.append({"role": item.role, "content": _joined(item.content)})
        else:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            _add_to_assistant_message(messages[-1], item)
    return messages


def _add_to_assistant_message(message: Json, item: MessageItem | ReasoningItem | CallItem) -> None:
    if isinstance(item, CallItem):
        function = {"name": item.name, "arguments": item.arguments}
        message.setdefault("tool_calls", []).append({"id": item.call_id, "type": "function", "function": function})
        return
    if isinstance(item, MessageItem):
        key = "content"
        new_text = _joined(item.content)
    else:
        key = "reasoning_content"
        new_text = _joined(item.content or item.summary)
    message[key] = "\n".join(text for text in (message.get(key), new_text) if text)


def _chat_of(body: ResponsesBody) -> Chat:
    """Translates the body into the service's request."""
    if body.previous_response_id is not None:
        message = "previous_response_id: responses are not stored, so send the whole input"
        raise ApiError(400, message, "previous_response_id")
    sampling = body.sampling() | {"max_tokens": body.max_output_tokens}
    if body.text.format is not None:
        sampling |= body.text.format.sampling()
    choice = body.tool_choice
    return Chat(
        messages=_messages(body),
        sampling=sampling,
        tools=[{"type": "function", "function": function} for function in body.functions()],
        tool_choice="required" if isinstance(choice, NamedChoice) else choice,
        tool_name=choice.name if isinstance(choice, NamedChoice) else None,
        is_parallel=body.parallel_tool_calls,
        template_options={"cache_salt": body.cache_salt},
        variables=effort_variables(body.reasoning.effort) | body.chat_template_kwargs,
    )


def _new_response(body: ResponsesBody, model: str) -> Json:
    """Returns the response object as it is before any output."""
    tool_defaults = {"type": "function", "parameters": None, "strict": False}
    return {
        **body.model_dump(include=_REPEATED_FIELDS),
        "id": new_id("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "status": "in_progress",
        "output": [],
        "error": None,
        "incomplete_details": None,
        "usage": None,
        "tools": [tool_defaults | function for function in body.functions()],
    }


def _new_item(block: Block) -> Json:
    """Returns the output item for a block that has just opened."""
    if block.kind == "call":
        return {
            "type": "function_call",
            "id": new_id("fc_"),
            "call_id": new_id("call_"),
            "name": block.name,
            "arguments": "",
        }
    if block.kind == "reasoning":
        return {"type": "reasoning", "id": new_id("rs_"), "summary": [], "content": []}
    return {"type": "message", "id": new_id("msg_"), "role": "assistant", "content": []}


def _content_part(block: Block) -> Json:
    """Returns the one part of an item of reasoning or of a message."""
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _call_events(item: Json, change: Change, block: Block, text: str) -> Iterator[_Event]:
    """Yields the events inside the item of a call, and fills the item in when it closes."""
    place = {"item_id": item["id"], "output_index": block.number}
    if change == "grow":
        yield "function_call_arguments.delta", place | {"delta": text}
    elif change == "close":
        yield "function_call_arguments.done", place | {"name": block.name, "arguments": block.text}
        item["arguments"] = block.text


def _text_events(item: Json, change: Change, block: Block, text: str) -> Iterator[_Event]:
    """Yields the events inside an item of reasoning or of a message, and fills the item in when it closes."""
    part = _content_part(block)
    place = {"item_id": item["id"], "output_index": block.number, "content_index": 0}
    logprobs: Json = {"logprobs": []} if block.kind == "content" else {}
    if change == "open":
        yield "content_part.added", place | {"part": part}
    elif change == "grow":
        yield f"{part['type']}.delta", place | logprobs | {"delta": text}
    else:
        yield f"{part['type']}.done", place | logprobs | {"text": block.text}
        yield "content_part.done", place | {"part": part}
        item["content"] = [part]


def _status(blocks: Blocks) -> str:
    return "incomplete" if blocks.finish_reason == "length" else "completed"


def _usage(reply: Reply) -> Json:
    return {
        "input_tokens": reply.num_prompt_tokens,
        "input_tokens_details": {"cached_tokens": reply.num_cached_tokens, "cache_write_tokens": 0},
        "output_tokens": reply.num_output_tokens,
        "output_tokens_details": {"reasoning_tokens": reply.num_reasoning_tokens},
        "total_tokens": reply.num_prompt_tokens + reply.num_output_tokens,
    }


async def _events(response: Json, reply: Reply) -> AsyncIterator[_Event]:
    """Yields the events of a reply, and fills `response` in as it goes.

    Events share their objects with `response`, so each must be encoded before the next is taken.
    """
    yield "created", {"response": response}
    yield "in_progress", {"response": response}
    blocks = Blocks(reply)
    async for change, block, text in blocks:
        if change == "open":
            response["output"].append(_new_item(block) | {"status": "in_progress"})
            yield "output_item.added", {"output_index": block.number, "item": response["output"][-1]}
        item = response["output"][-1]
        events_inside = _call_events if block.kind == "call" else _text_events
        for inner_event in events_inside(item, change, block, text):
            yield inner_event
        if change == "close":
            item["status"] = _status(blocks)
            yield "output_item.done", {"output_index": block.number, "item": item}
    response["status"] = _status(blocks)
    if response["status"] == "incomplete":
        response["incomplete_details"] = {"reason": "max_output_tokens"}
    response["usage"] = _usage(reply)
    yield response["status"], {"response": response}


def _stream(response: Json, reply: Reply) -> Response:
    """Returns a response that sends the reply's events, numbered from 0."""
    sequence_numbers = itertools.count()

    def encoded(kind: str, fields: Json) -> str:
        return event({"type": f"response.{kind}", "sequence_number": next(sequence_numbers)} | fields, is_named=True)

    def error_event(error: ApiError) -> str:
        failure = {"status": "failed", "error": {"code": "server_error", "message": error.message}}
        return encoded("failed", {"response": response | failure})

    return EventStream((encoded(kind, fields) async for kind, fields in _events(response, reply)), error_event)


@router.post("/v1/responses")
async def create_response(body: ResponsesBody, service: Served) -> Response:
    """Answers a conversation in OpenAI's Responses protocol."""
    model = service.name(body.model)
    reply = await service.chat(_chat_of(body))
    response = _new_response(body, model)
    if body.stream:
        return _stream(response, reply)
    async for _ in _events(response, reply):
        pass
    return json_response(response)
