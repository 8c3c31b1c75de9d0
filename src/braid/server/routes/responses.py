"""POST /v1/responses, with no state kept between requests."""

import itertools
import time
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

from fastapi import APIRouter
from pydantic import BeforeValidator, Field
from starlette.responses import Response

from braid.server.errors import ApiError
from braid.server.routes.blocks import Block, Blocks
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
    return {**item, "type": item.get("type") or "message"} if isinstance(item, dict) else item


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
        """Tools of other types run on OpenAI's servers, and are skipped."""
        return [tool.model_dump(exclude={"type"}, exclude_none=True) for tool in self.tools if tool.type == "function"]


def _joined(content: str | list[Text]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


def _messages(body: ResponsesBody) -> list[Json]:
    """The assistant's reasoning, text and calls are items of their own, but one message."""
    messages: list[Json] = [{"role": "system", "content": body.instructions}] if body.instructions else []
    for item in (
        [MessageItem(type="message", role="user", content=body.input)] if isinstance(body.input, str) else body.input
    ):
        if isinstance(item, CallOutputItem):
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _joined(item.output)})
        elif isinstance(item, MessageItem) and item.role != "assistant":
            messages.append({"role": item.role, "content": _joined(item.content)})
        else:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            turn = messages[-1]
            if isinstance(item, CallItem):
                function = {"name": item.name, "arguments": item.arguments}
                turn.setdefault("tool_calls", []).append({"id": item.call_id, "type": "function", "function": function})
            else:
                key, text = (
                    ("content", item.content)
                    if isinstance(item, MessageItem)
                    else ("reasoning_content", item.content or item.summary)
                )
                turn[key] = "\n".join(filter(None, (turn.get(key), _joined(text))))
    return messages


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _new_item(block: Block) -> Json:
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


async def _events(response: Json, reply: Reply) -> AsyncIterator[tuple[str, Json]]:
    """Also completes `response`. Each event must be encoded before the next is taken."""
    yield "created", {"response": response}
    yield "in_progress", {"response": response}
    blocks = Blocks(reply)
    async for change, block, text in blocks:
        if change == "open":
            response["output"].append(_new_item(block) | {"status": "in_progress"})
        item, is_call = response["output"][-1], block.kind == "call"
        place = {"item_id": item["id"], "output_index": block.number} | ({} if is_call else {"content_index": 0})
        name = "function_call_arguments" if is_call else _part(block)["type"]
        extra: Json = {"logprobs": []} if block.kind == "content" else {}
        if change == "open":
            yield "output_item.added", {"output_index": block.number, "item": item}
            if not is_call:
                yield "content_part.added", place | {"part": _part(block)}
        elif change == "grow":
            yield f"{name}.delta", place | extra | {"delta": text}
        else:
            yield (
                f"{name}.done",
                place | extra | ({"name": block.name, "arguments": block.text} if is_call else {"text": block.text}),
            )
            if not is_call:
                yield "content_part.done", place | {"part": _part(block)}
            item |= {"arguments": block.text} if is_call else {"content": [_part(block)]}
            item["status"] = "incomplete" if blocks.last.finish_reason == "length" else "completed"
            yield "output_item.done", {"output_index": block.number, "item": item}
    is_cut = blocks.last.finish_reason == "length"
    response |= (
        {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        if is_cut
        else {"status": "completed"}
    )
    response["usage"] = {
        "input_tokens": reply.num_prompt_tokens,
        "input_tokens_details": {"cached_tokens": reply.num_cached_tokens, "cache_write_tokens": 0},
        "output_tokens": reply.num_output_tokens,
        "output_tokens_details": {"reasoning_tokens": reply.num_reasoning_tokens},
        "total_tokens": reply.num_prompt_tokens + reply.num_output_tokens,
    }
    yield response["status"], {"response": response}


@router.post("/v1/responses")
async def create_response(body: ResponsesBody, service: Served) -> Response:
    model, choice, format = service.name(body.model), body.tool_choice, body.text.format
    if body.previous_response_id is not None:
        raise ApiError(
            400, "previous_response_id: responses are not stored, so send the whole input", "previous_response_id"
        )
    chat = Chat(
        messages=_messages(body),
        sampling=body.sampling() | {"max_tokens": body.max_output_tokens} | (format.sampling() if format else {}),
        tools=[{"type": "function", "function": function} for function in body.functions()],
        tool_choice="required" if isinstance(choice, NamedChoice) else choice,
        tool_name=choice.name if isinstance(choice, NamedChoice) else None,
        is_parallel=body.parallel_tool_calls,
        template_options={"cache_salt": body.cache_salt},
        variables=effort_variables(body.reasoning.effort) | body.chat_template_kwargs,
    )
    reply, numbers = await service.chat(chat), itertools.count()
    response = body.model_dump(
        include={"instructions", "max_output_tokens", "parallel_tool_calls", "temperature", "tool_choice", "top_p"}
    )
    response |= {
        "id": new_id("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "status": "in_progress",
    }
    response |= {"output": [], "error": None, "incomplete_details": None, "usage": None}
    response["tools"] = [{"type": "function", "parameters": None, "strict": False} | each for each in body.functions()]

    def numbered(kind: str, fields: Json) -> str:
        return event({"type": f"response.{kind}", "sequence_number": next(numbers)} | fields, is_named=True)

    def failed(error: ApiError) -> str:
        return numbered(
            "failed",
            {"response": response | {"status": "failed", "error": {"code": "server_error", "message": error.message}}},
        )

    if body.stream:
        return EventStream((numbered(*each) async for each in _events(response, reply)), failed)
    async for _ in _events(response, reply):
        pass
    return json_response(response)
