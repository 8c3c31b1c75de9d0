"""A reply as a response, whole or as events."""

import io
import itertools
import json
import time
from collections.abc import AsyncIterator, Iterator
from typing import NamedTuple

from braid.server.errors import ApiError
from braid.server.routes.blocks import Block, Blocks, Change
from braid.server.routes.responses.body import ResponsesBody
from braid.server.routes.responses.calls import finished_item, function_item
from braid.server.routes.responses.logprobs import ContentLogprobs
from braid.server.routes.responses.tools import Catalogue, FunctionTool, Tool, is_skipped
from braid.server.routes.transcript import seal
from braid.server.service import Reply, Service
from braid.server.wire import EventStream, Json, encode, event, new_id

# The fields of a request that its response repeats as they are.
_REPEATED_FIELDS = {
    "instructions",
    "max_output_tokens",
    "max_tool_calls",
    "metadata",
    "parallel_tool_calls",
    "prompt_cache_key",
} | {"safety_identifier", "temperature", "top_logprobs", "top_p", "truncation", "user"}
_BULKY_FIELDS = ("instructions", "metadata", "text", "tools")  # of a response, which may be as large as its request

_Event = tuple[str, Json]  # its type, without "response.", and its other fields


class NewResponse(NamedTuple):
    """A response before any output. Its bulky fields never change, and are encoded once for all its events."""

    fields: Json  # the others
    bulk: str  # a JSON object


def new_response(body: ResponsesBody, model: str) -> NewResponse:
    """Returns the response for a request. It blocks."""
    fields = _first_fields(body, model)
    bulk = {name: fields.pop(name) for name in _BULKY_FIELDS}
    pieces = json.JSONEncoder(separators=(",", ":")).iterencode(bulk)  # unlike `dumps`, this lets other threads run
    text = io.StringIO()
    text.writelines(pieces)
    return NewResponse(fields, text.getvalue())


def _first_fields(body: ResponsesBody, model: str) -> Json:
    """Returns the response object as it is before any output. Its tools are those that the model can call."""
    given = body.model_dump(include={"reasoning", "text", "tool_choice"}, exclude_unset=True, by_alias=True)
    return {
        **body.model_dump(include=_REPEATED_FIELDS),
        "id": new_id("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "completed_at": None,
        "model": model,
        "status": "in_progress",
        "background": False,
        "store": False,
        "previous_response_id": None,
        "output": [],
        "error": None,
        "incomplete_details": None,
        "usage": None,
        "reasoning": {"effort": None, "summary": None} | given.get("reasoning", {}),
        "text": {"format": {"type": "text"}} | given.get("text", {}),
        "tool_choice": given.get("tool_choice", "auto"),
        "tools": [_repeated_tool(tool) for tool in body.tools if not is_skipped(tool)],
    }


def _repeated_tool(tool: Tool) -> Json:
    defaults = {"parameters": None, "strict": False} if isinstance(tool, FunctionTool) else {}
    return defaults | tool.model_dump(exclude_unset=True)


class ResponseWriter:
    """Writes one reply into a response, and tells of each change in events."""

    def __init__(
        self, response: NewResponse, reply: Reply, *, body: ResponsesBody, catalogue: Catalogue, service: Service
    ) -> None:
        self._response = response.fields
        self._bulk = response.bulk
        self._reply = reply
        self._catalogue = catalogue
        self._has_summaries = body.reasoning.wants_summary
        self._seals_reasoning = "reasoning.encrypted_content" in body.include
        self._logprobs = ContentLogprobs(service, body.top_logprobs) if body.wants_logprobs else None
        self._sequence_numbers = itertools.count()
        self._item: Json = {}  # the one that is being written
        self._part: Json = {}  # the one part of its content
        self._growing: Block | None = None  # whose text the item does not have yet

    async def whole(self) -> str:
        """Returns the finished response as JSON."""
        async for _ in self._events():
            pass
        return self._with_bulk(self._response)

    def stream(self) -> EventStream:
        events = (self._encoded(kind, fields) async for kind, fields in self._events())
        return EventStream(events, self._error_event, self._keep_alive)

    def _with_bulk(self, response: Json) -> str:
        return f"{encode(response)[:-1]},{self._bulk[1:]}"

    def _head(self, kind: str) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._sequence_numbers)}

    def _encoded(self, kind: str, fields: Json) -> str:
        """Returns an event. One that has the response has nothing else."""
        head = self._head(kind)
        if "response" not in fields:
            return event(head | fields, is_named=True)
        data = f'{encode(head)[:-1]},"response":{self._with_bulk(fields["response"])}}}'
        return f"event: {head['type']}\ndata: {data}\n\n"

    def _keep_alive(self) -> str:
        """Returns an event for a silence, since some clients do not count a comment as a sign of life.

        Others take its output for all that they have gathered, so that is complete.
        """
        if self._growing is not None:
            self._fill_in(self._growing)
        brief: Json = self._response | {"instructions": None, "tools": []}
        return event(self._head("in_progress") | {"response": brief}, is_named=True)

    def _error_event(self, error: ApiError) -> str:
        failure = {"status": "failed", "error": {"code": "server_error", "message": error.message}}
        return self._encoded("failed", {"response": self._response | failure})

    async def _events(self) -> AsyncIterator[_Event]:
        """Yields the reply's events. They share their objects with the response, so each must be encoded at once."""
        response = self._response
        yield "created", {"response": response}
        yield "in_progress", {"response": response}
        blocks = Blocks(self._reply, self._logprobs.add if self._logprobs else None)
        async for change, block, text in blocks:
            events_of = self._call_events if block.kind == "call" else self._text_events
            for new_event in events_of(change, block, text):
                yield new_event
            if change == "close":
                self._growing = None
                self._item["status"] = "incomplete" if block.is_cut else "completed"
                yield "output_item.done", {"output_index": block.number, "item": self._item}
        if blocks.finish_reason == "length" and blocks.all:  # without a block, the request only warmed the cache
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        else:
            response |= {"status": "completed", "completed_at": int(time.time())}
        response |= {"usage": _usage(self._reply), "timings": self._reply.timings()}
        yield response["status"], {"response": response}

    def _added(self, block: Block, item: Json) -> _Event:
        """Adds an item to the output, and returns the event that says so."""
        self._item = item | {"status": "in_progress"}
        self._growing = block
        self._response["output"].append(self._item)
        return "output_item.added", {"output_index": block.number, "item": self._item}

    def _fill_in(self, block: Block) -> None:
        """Puts a block's text so far into its item."""
        if block.kind == "call":
            self._item["arguments"] = block.text
            return
        self._part["text"] = block.text
        self._item["content"] = [self._part]
        if block.kind == "reasoning" and self._has_summaries:
            self._item["summary"] = [{"type": "summary_text", "text": block.text}]

    def _place(self, block: Block) -> Json:
        return {"item_id": self._item["id"], "output_index": block.number}

    def _call_events(self, change: Change, block: Block, text: str) -> Iterator[_Event]:
        """Yields the events of a call. Only a function's grows; any other is known once its arguments are whole."""
        address = self._catalogue.address_of(block.name)
        if address.kind != "function":
            if change == "close":
                yield from self._whole_call_events(block, finished_item(address, block))
        elif change == "open":
            yield self._added(block, function_item(address))
        elif change == "grow":
            yield "function_call_arguments.delta", self._place(block) | {"delta": text}
        else:
            self._fill_in(block)
            yield "function_call_arguments.done", self._place(block) | {"name": address.name, "arguments": block.text}

    def _whole_call_events(self, block: Block, item: Json) -> Iterator[_Event]:
        if item["type"] != "custom_tool_call":
            yield self._added(block, item)
            return
        yield self._added(block, item | {"input": ""})
        self._item["input"] = item["input"]
        yield "custom_tool_call_input.delta", self._place(block) | {"delta": item["input"]}
        yield "custom_tool_call_input.done", self._place(block) | {"input": item["input"]}

    def _text_events(self, change: Change, block: Block, text: str) -> Iterator[_Event]:
        """Yields the events of reasoning or of a message, each of which has one part."""
        if change == "open":
            item, self._part = _new_text_item(block)
            yield self._added(block, item)
        part = self._part
        place = self._place(block) | {"content_index": 0}
        if change == "open":
            yield "content_part.added", place | {"part": part}
        elif change == "grow":
            yield f"{part['type']}.delta", place | {"delta": text} | self._new_logprobs(block, text)
        else:
            self._fill_in(block)
            yield f"{part['type']}.done", place | {key: part[key] for key in ("text", "logprobs") if key in part}
            yield "content_part.done", place | {"part": part}
        if block.kind == "reasoning" and self._has_summaries:
            yield from self._summary_events(change, block, text)
        if block.kind == "reasoning" and self._seals_reasoning and change == "close":
            self._item["encrypted_content"] = seal(block.text)

    def _new_logprobs(self, block: Block, text: str) -> Json:
        """Adds the logprobs of new content to its part, and returns them as the field of its event."""
        if block.kind != "content":
            return {}
        entries = self._logprobs.take(text, opens_block=len(block.pieces) == 1) if self._logprobs else []
        self._part["logprobs"] += entries
        return {"logprobs": entries}

    def _summary_events(self, change: Change, block: Block, text: str) -> Iterator[_Event]:
        """Yields the reasoning once more as its own summary, which is all that some clients show."""
        place = self._place(block) | {"summary_index": 0}
        if change == "open":
            yield "reasoning_summary_part.added", place | {"part": {"type": "summary_text", "text": ""}}
        elif change == "grow":
            yield "reasoning_summary_text.delta", place | {"delta": text}
        else:
            yield "reasoning_summary_text.done", place | {"text": block.text}
            yield "reasoning_summary_part.done", place | {"part": self._item["summary"][0]}


def _new_text_item(block: Block) -> tuple[Json, Json]:
    """Returns the empty item for reasoning or for a message, and the empty part that it will have."""
    if block.kind == "reasoning":
        item: Json = {"type": "reasoning", "id": new_id("rs_"), "summary": [], "content": []}
        return item, {"type": "reasoning_text", "text": ""}
    item = {"type": "message", "id": new_id("msg_"), "role": "assistant", "content": []}
    return item, {"type": "output_text", "text": "", "annotations": [], "logprobs": []}


def _usage(reply: Reply) -> Json:
    return {
        "input_tokens": reply.num_prompt_tokens,
        "input_tokens_details": {"cached_tokens": reply.num_cached_tokens, "cache_write_tokens": 0},
        "output_tokens": reply.num_output_tokens,
        "output_tokens_details": {"reasoning_tokens": reply.num_reasoning_tokens},
        "total_tokens": reply.num_prompt_tokens + reply.num_output_tokens,
    }
