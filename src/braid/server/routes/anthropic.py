"""POST /v1/messages and /v1/messages/count_tokens"""

from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated, Literal

from fastapi import APIRouter
from pydantic import Field
from pydantic_core import from_json
from starlette.responses import Response

from braid.server.errors import ApiError
from braid.server.routes.blocks import Block, BlockKind, Blocks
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
# The type of the deltas that make a block grow, and the key of their text.
_DELTAS: dict[BlockKind, tuple[str, str]] = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}

router = APIRouter()


class Thinking(Body):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUse(Body):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json

    def call(self) -> Json:
        """Returns the call in OpenAI's form."""
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.input}}


class ToolResult(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[TextPart] = ""
    is_error: bool = False

    def message(self) -> Json:
        """Returns the result as a message in OpenAI's form."""
        text = "\n".join(_texts(self.content))
        if self.is_error:
            text = f"Error: {text}"
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": text}


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Annotated[TextPart | Thinking | ToolUse | ToolResult, Field(discriminator="type")]]

    def messages(self) -> list[Json]:
        """Returns the turn as messages in OpenAI's form. Tool results are messages of their own, before the text."""
        if isinstance(self.content, str):
            return [{"role": self.role, "content": self.content}]
        results = [block.message() for block in self.content if isinstance(block, ToolResult)]
        texts = [block.text for block in self.content if isinstance(block, TextPart)]
        thoughts = [block.thinking for block in self.content if isinstance(block, Thinking)]
        calls = [block.call() for block in self.content if isinstance(block, ToolUse)]
        if results and not texts and not calls:
            return results
        message: Json = {"role": self.role, "content": "\n".join(texts)}
        if thoughts:
            message["reasoning_content"] = "\n".join(thoughts)
        if calls:
            message["tool_calls"] = calls
        return [*results, message]


class AnthropicTool(Body):
    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    input_schema: Json | None = None  # a tool without one runs on Anthropic's servers

    def tool(self) -> Json:
        """Returns the tool in OpenAI's form."""
        function: Json = {"name": self.name}
        if self.description is not None:
            function["description"] = self.description
        function["parameters"] = self.input_schema
        return {"type": "function", "function": function}


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingConfig(Body):
    type: Literal["enabled", "adaptive", "disabled"]


class OutputConfig(Body):
    format: Format | None = None


class CountBody(SamplingBody):
    """The fields that make a message's prompt."""

    messages: Annotated[Items[Turn], Field(min_length=1)]
    system: str | Items[TextPart] = ""
    tools: Items[AnthropicTool] = Field([])
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingConfig | None = None

    def chat(self) -> Chat:
        """Returns the service's request, with nothing yet about sampling."""
        messages: list[Json] = []
        system_text = self._system_text()
        if system_text:
            messages.append({"role": "system", "content": system_text})
        for turn in self.messages:
            messages += turn.messages()
        # A last turn of the assistant's is the beginning of the reply.
        is_continued = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        choice = self.tool_choice
        return Chat(
            messages=messages,
            tools=[tool.tool() for tool in self.tools if tool.input_schema is not None],
            tool_choice=choice.type if choice.type in ("auto", "none") else "required",
            tool_name=choice.name if choice.type == "tool" else None,
            is_parallel=not choice.disable_parallel_tool_use,
            template_options={
                "add_generation_prompt": not is_continued,
                "continue_final_message": is_continued,
                "cache_salt": self.cache_salt,
            },
            variables={"enable_thinking": self.thinking.type != "disabled"} if self.thinking else {},
        )

    def _system_text(self) -> str:
        """Returns the system prompt without the billing header, which is a block or the first line of a string."""
        texts = _texts(self.system)
        if isinstance(self.system, str) and self.system.startswith(_BILLING_HEADER):
            _, _, other_lines = self.system.partition("\n")
            texts = [other_lines]
        return "\n".join(text for text in texts if not text.startswith(_BILLING_HEADER))


class MessagesBody(CountBody):
    """A request for the assistant's next message."""

    max_tokens: Int
    stop_sequences: Stops = Field([])
    output_config: OutputConfig = OutputConfig()


def _texts(content: str | list[TextPart]) -> list[str]:
    return [content] if isinstance(content, str) else [part.text for part in content]


def _content_block(block: Block) -> Json:
    """Returns a block of the reply in Anthropic's form."""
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
    """Returns the fields that say why the reply ended."""
    if blocks.finish_reason == "stop" and isinstance(blocks.stop_reason, str):
        return {"stop_reason": "stop_sequence", "stop_sequence": blocks.stop_reason}
    return {"stop_reason": _STOP_REASONS.get(blocks.finish_reason or ""), "stop_sequence": None}


def _usage(reply: Reply) -> Json:
    return {
        "input_tokens": reply.num_prompt_tokens - reply.num_cached_tokens,
        "cache_read_input_tokens": reply.num_cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": reply.num_output_tokens,
    }


def _event(kind: str, **fields: object) -> str:
    return event({"type": kind, **fields}, is_named=True)


def _error_event(error: ApiError) -> str:
    return event(error.body("/v1/messages"), is_named=True)


async def _events(head: Json, reply: Reply) -> AsyncIterator[str]:
    """Yields the events of a streamed message."""
    blocks = Blocks(reply)
    async for change, block, text in blocks:
        if change == "open":
            if block.number == 0:  # the start waits for the first block, which brings the count of cached tokens
                unfinished: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
                yield _event("message_start", message=head | unfinished | {"usage": _usage(reply)})
            yield _event("content_block_start", index=block.number, content_block=_content_block(block))
        elif change == "grow":
            delta_type, key = _DELTAS[block.kind]
            yield _event("content_block_delta", index=block.number, delta={"type": delta_type, key: text})
        else:
            yield _event("content_block_stop", index=block.number)
    yield _event("message_delta", delta=_ending(blocks), usage=_usage(reply)) + _event("message_stop")


@router.post("/v1/messages")
async def create_message(body: MessagesBody, service: Served) -> Response:
    """Answers a conversation in Anthropic's protocol."""
    head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": service.name(body.model)}
    chat = body.chat()
    sampling = body.sampling() | {"max_tokens": body.max_tokens, "stop": body.stop_sequences}
    if body.output_config.format is not None:
        sampling |= body.output_config.format.sampling()
    chat.sampling = sampling
    reply = await service.chat(chat)
    if body.stream:
        return EventStream(_events(head, reply), _error_event)
    blocks = Blocks(reply)
    async for _ in blocks:
        pass
    content = [_content_block(block) for block in blocks.all]
    return json_response(head | {"content": content, "usage": _usage(reply)} | _ending(blocks))


@router.post("/v1/messages/count_tokens")
async def count_tokens(body: CountBody, service: Served) -> Response:
    """Counts the tokens of a conversation's prompt."""
    service.name(body.model)  # refuses a model that is not served
    prompt = await service.offload(lambda: service.chat_prompt(body.chat()))
    return json_response({"input_tokens": len(prompt.token_ids)})
