"""A reply as an Anthropic message, whole or as events."""

from collections.abc import AsyncIterator

from braid.server.errors import ApiError
from braid.server.routes.blocks import Block, BlockKind, Blocks
from braid.server.routes.transcript import seal
from braid.server.service import Reply
from braid.server.wire import EventStream, Json, event, new_id

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# The type of the deltas that make a block grow, and the key of their text.
_DELTAS: dict[BlockKind, tuple[str, str]] = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageWriter:
    """Writes one reply. Thinking that the client does not want to see travels in its block's signature."""

    def __init__(self, reply: Reply, model: str, *, hides_thinking: bool, last_fields: Json) -> None:
        """`last_fields` go into the whole message, or into the event that ends a streamed one."""
        self._reply = reply
        self._blocks = Blocks(reply)
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}
        self._hides_thinking = hides_thinking
        self._last_fields = last_fields
        self._has_started = False
        self._open_block: Block | None = None

    async def whole(self) -> Json:
        async for _ in self._blocks:
            pass
        blocks = self._blocks.all
        if self._blocks.finish_reason != "length":  # a call that broke off has come as text too
            blocks = [block for block in blocks if not block.is_cut]
        content = [self._content_block(block) for block in blocks]
        return self._head | {"content": content} | self._ending() | self._totals()

    def stream(self) -> EventStream:
        return EventStream(self._events(), _error_event, self._keep_alive)

    async def _events(self) -> AsyncIterator[str]:
        async for change, block, text in self._blocks:
            if change == "open":
                self._open_block = block
                opened = self._content_block(block)
                if block.kind == "reasoning":
                    opened["signature"] = ""
                yield self._start() + _event("content_block_start", index=block.number, content_block=opened)
            elif change == "close":
                self._open_block = None
                yield self._signature_event(block) + _event("content_block_stop", index=block.number)
            elif not self._is_hidden(block):
                yield _delta_event(block, text)
        yield self._start() + _event("message_delta", delta=self._ending(), **self._totals()) + _event("message_stop")

    def _start(self) -> str:
        """Returns the event that starts the message, once. It is put off for the count of cached tokens."""
        if self._has_started:
            return ""
        self._has_started = True
        unfinished: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        return _event("message_start", message=self._head | unfinished | {"usage": self._usage()})

    def _keep_alive(self) -> str:
        """Returns an event for a silence. The SDKs swallow pings, so inside a block it is an empty delta."""
        if self._open_block is not None:
            return _delta_event(self._open_block, "")
        return self._start() + _event("ping")

    def _is_hidden(self, block: Block) -> bool:
        return self._hides_thinking and block.kind == "reasoning"

    def _signature(self, block: Block) -> str:
        """Returns the signature of thinking. It is never empty, since some clients then drop the block."""
        return seal(block.text if self._hides_thinking else "")

    def _signature_event(self, block: Block) -> str:
        if block.kind != "reasoning":
            return ""
        delta = {"type": "signature_delta", "signature": self._signature(block)}
        return _event("content_block_delta", index=block.number, delta=delta)

    def _content_block(self, block: Block) -> Json:
        if block.kind == "reasoning":
            thinking = "" if self._hides_thinking else block.text
            return {"type": "thinking", "thinking": thinking, "signature": self._signature(block)}
        if block.kind == "content":
            return {"type": "text", "text": block.text}
        return {"type": "tool_use", "id": new_id("toolu_"), "name": block.name, "input": block.arguments() or {}}

    def _ending(self) -> Json:
        """Returns the fields that say why the reply ended."""
        blocks = self._blocks
        if blocks.finish_reason == "stop" and isinstance(blocks.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": blocks.stop_reason}
        if self._reply.has_filled_context:
            return {"stop_reason": "model_context_window_exceeded", "stop_sequence": None}
        return {"stop_reason": _STOP_REASONS.get(blocks.finish_reason or ""), "stop_sequence": None}

    def _totals(self) -> Json:
        return {"usage": self._usage(), "timings": self._reply.timings()} | self._last_fields

    def _usage(self) -> Json:
        reply = self._reply
        return {
            "input_tokens": reply.num_prompt_tokens - reply.num_cached_tokens,
            "cache_read_input_tokens": reply.num_cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": reply.num_output_tokens,
            "output_tokens_details": {"thinking_tokens": reply.num_reasoning_tokens},
        }


def _event(kind: str, **fields: object) -> str:
    return event({"type": kind, **fields}, is_named=True)


def _delta_event(block: Block, text: str) -> str:
    delta_type, key = _DELTAS[block.kind]
    return _event("content_block_delta", index=block.number, delta={"type": delta_type, key: text})


def _error_event(error: ApiError) -> str:
    return event(error.body("/v1/messages"), is_named=True)
