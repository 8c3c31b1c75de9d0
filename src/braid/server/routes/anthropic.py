"""POST /v1/messages and /v1/messages/count_tokens"""

from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated, Literal

from fastapi import APIRouter
from pydantic import Field
from pydantic_core import from_json
from starlette.responses import Response

from braid.server.routes.blocks import Block, Blocks
from braid.server.routes.chat import TextPart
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
    Stops,
    event,
    json_response,
    new_id,
)

_BILLING_HEADER = "x-anthropic-billing-header"  # differs in every request, and would defeat the prefix cache
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}

router = APIRouter()


class Thinking(Body):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUse(Body):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolResult(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[TextPart] = ""
    is_error: bool = False


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Annotated[TextPart | Thinking | ToolUse | ToolResult, Field(discriminator="type")]]

    def messages(self) -> list[Json]:
        """Tool results are messages of their own, before the text."""
        blocks = [TextPart(type="text", text=self.content)] if isinstance(self.content, str) else self.content
        results = [
            {
                "role": "tool",
                "tool_call_id": block.tool_use_id,
                "content": "Error: " * block.is_error + "\n".join(_texts(block.content)),
            }
            for block in blocks
            if isinstance(block, ToolResult)
        ]
        texts = [block.text for block in blocks if isinstance(block, TextPart)]
        message: Json = {"role": self.role, "content": "\n".join(texts)}
        if thoughts := [block.thinking for block in blocks if isinstance(block, Thinking)]:
            message["reasoning_content"] = "\n".join(thoughts)
        if uses := [block for block in blocks if isinstance(block, ToolUse)]:
            message["tool_calls"] = [
                {"id": use.id, "type": "function", "function": {"name": use.name, "arguments": use.input}}
                for use in uses
            ]
        return results + [message] * (not results or bool(texts or uses))


class AnthropicTool(Body):
    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    input_schema: Json | None = None  # a tool without one runs on Anthropic's servers


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingConfig(Body):
    type: Literal["enabled", "adaptive", "disabled"]


class OutputConfig(Body):
    format: Format | None = None


class CountBody(SamplingBody):
    messages: Annotated[Items[Turn], Field(min_length=1)]
    system: str | Items[TextPart] = ""
    tools: Items[AnthropicTool] = Field([])
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingConfig | None = None

    def chat(self) -> Chat:
        texts = [
            text.partition("\n")[2] if text.startswith(_BILLING_HEADER) and isinstance(self.system, str) else text
            for text in _texts(self.system)
        ]
        system = "\n".join(text for text in texts if not text.startswith(_BILLING_HEADER))
        messages = [{"role": "system", "content": system}] * bool(system) + [
            each for turn in self.messages for each in turn.messages()
        ]
        functions = [
            {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
            for tool in self.tools
            if tool.input_schema is not None
        ]
        continues, choice = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1], self.tool_choice
        return Chat(
            messages=messages,
            tools=[
                {"type": "function", "function": {key: value for key, value in each.items() if value is not None}}
                for each in functions
            ],
            tool_choice=choice.type if choice.type in ("auto", "none") else "required",
            tool_name=choice.name if choice.type == "tool" else None,
            is_parallel=not choice.disable_parallel_tool_use,
            template_options={
                "add_generation_prompt": not continues,
                "continue_final_message": continues,
                "cache_salt": self.cache_salt,
            },
            variables={"enable_thinking": self.thinking.type != "disabled"} if self.thinking else {},
        )


class MessagesBody(CountBody):
    max_tokens: Int
    stop_sequences: Stops = Field([])
    output_config: OutputConfig = OutputConfig()


def _texts(content: str | list[TextPart]) -> list[str]:
    return [content] if isinstance(content, str) else [part.text for part in content]


def _content(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    if block.kind == "content":
        return {"type": "text", "text": block.text}
    arguments = {}
    with suppress(ValueError):  # a call that is not finished has no input
        arguments = from_json(block.text, allow_inf_nan=False)
    return {
        "type": "tool_use",
        "id": new_id("toolu_"),
        "name": block.name,
        "input": arguments if isinstance(arguments, dict) else {},
    }


def _ending(blocks: Blocks) -> Json:
    stop = blocks.last.output.stop_reason
    if blocks.last.finish_reason == "stop" and isinstance(stop, str):
        return {"stop_reason": "stop_sequence", "stop_sequence": stop}
    return {"stop_reason": _STOP_REASONS.get(blocks.last.finish_reason or ""), "stop_sequence": None}


def _usage(reply: Reply) -> Json:
    return {
        "input_tokens": reply.num_prompt_tokens - reply.num_cached_tokens,
        "cache_read_input_tokens": reply.num_cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": reply.num_output_tokens,
    }


async def _events(head: Json, reply: Reply) -> AsyncIterator[str]:
    def named(kind: str, **fields: object) -> str:
        return event({"type": kind, **fields}, is_named=True)

    blocks = Blocks(reply)
    async for change, block, text in blocks:
        if change == "open":
            if block.number == 0:  # only now are the cached tokens known
                yield named(
                    "message_start",
                    message=head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(reply)},
                )
            yield named("content_block_start", index=block.number, content_block=_content(block))
        elif change == "grow":
            kind, key = {
                "reasoning": ("thinking", "thinking"),
                "content": ("text", "text"),
                "call": ("input_json", "partial_json"),
            }[block.kind]
            yield named("content_block_delta", index=block.number, delta={"type": f"{kind}_delta", key: text})
        else:
            yield named("content_block_stop", index=block.number)
    yield named("message_delta", delta=_ending(blocks), usage=_usage(reply)) + named("message_stop")


@router.post("/v1/messages")
async def create_message(body: MessagesBody, service: Served) -> Response:
    head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": service.name(body.model)}
    chat, format = body.chat(), body.output_config.format
    chat.sampling = (
        body.sampling()
        | {"max_tokens": body.max_tokens, "stop": body.stop_sequences}
        | (format.sampling() if format else {})
    )
    reply = await service.chat(chat)
    if body.stream:
        return EventStream(_events(head, reply), lambda error: event(error.body("/v1/messages"), is_named=True))
    async for _ in (blocks := Blocks(reply)):
        pass
    return json_response(head | {"content": list(map(_content, blocks.all)), "usage": _usage(reply)} | _ending(blocks))


@router.post("/v1/messages/count_tokens")
async def count_tokens(body: CountBody, service: Served) -> Response:
    service.name(body.model)
    prompt = await service.offload(lambda: service.chat_prompt(body.chat()))
    return json_response({"input_tokens": len(prompt.token_ids)})
