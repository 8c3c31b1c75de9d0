"""The edits of `context_management`, which clear old reasoning and old tool results from the prompt."""

from collections.abc import Callable, Set
from dataclasses import replace
from functools import cache, partial
from typing import Annotated, ClassVar, Literal, NamedTuple

from pydantic import Field

from braid.server.errors import ApiError
from braid.server.fields import Screened
from braid.server.routes.transcript import prompt_size
from braid.server.routes.unions import ByType, Other
from braid.server.service import Chat, Service
from braid.server.wire import Body, Int, Items, Json

MAX_EDITS = 8
_CLEARED = "[This result was cleared to save room.]"

_Count = Annotated[Int, Field(ge=0)]


class Amount(Body):
    type: Literal["input_tokens", "tool_uses", "thinking_turns", "all"]
    value: _Count = 0


class ClearThinking(Screened):
    """An edit that keeps the reasoning of the last turns, or of all. A turn lasts until the user speaks."""

    place: ClassVar = "context_management.edits[]."

    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"] | Amount = Amount(type="thinking_turns", value=1)

    def cleared(self, messages: list[Json]) -> tuple[list[Json], int]:
        """Returns the messages after the edit, and the number of turns that lost their reasoning."""
        if self.keep == "all" or self.keep.type == "all":
            return messages, 0
        edited = []
        num_turns = 0  # with reasoning, from the end
        is_counted = False
        for message in reversed(messages):
            if message["role"] == "user":
                is_counted = False
            elif message.get("reasoning_content") and not is_counted:
                num_turns += 1
                is_counted = True
            is_cleared = num_turns > self.keep.value and "reasoning_content" in message
            edited.append(message | {"reasoning_content": ""} if is_cleared else message)
        return edited[::-1], max(num_turns - self.keep.value, 0)


class ClearToolUses(Screened):
    """An edit that clears all but the last tool results, once the conversation has reached some size."""

    place: ClassVar = "context_management.edits[]."

    type: Literal["clear_tool_uses_20250919"]
    trigger: Amount = Amount(type="input_tokens", value=100_000)
    keep: Amount = Amount(type="tool_uses", value=3)
    clear_at_least: Amount = Amount(type="input_tokens")
    exclude_tools: Items[str] = Field([])
    clear_tool_inputs: bool | Items[str] = False

    def is_triggered(self, service: Service, chat: Chat, size: Callable[[], int]) -> bool:
        """Returns whether the conversation is past the trigger, or past the context, which may be the smaller."""
        if self.trigger.type == "tool_uses":
            return len(_calls(chat.messages)) > self.trigger.value
        return size() > min(self.trigger.value, service.reader.max_model_len - 1)

    def cleared(self, messages: list[Json], spared_ids: Set[str]) -> tuple[list[Json], int]:
        """Returns the messages after the edit, and the number of calls whose results it cleared."""
        calls = _calls(messages)
        excluded = set(self.exclude_tools)
        older = calls[: max(len(calls) - self.keep.value, 0)]
        names = {call["id"]: call["function"]["name"] for call in older}
        ids = {call_id for call_id, name in names.items() if name not in excluded} - spared_ids
        emptied_ids = ids if self.clear_tool_inputs is True else set()
        if isinstance(self.clear_tool_inputs, list):
            emptied_names = set(self.clear_tool_inputs)
            emptied_ids = {call_id for call_id in ids if names[call_id] in emptied_names}

        edited = []
        for message in messages:
            changes: Json = {}
            if message.get("tool_call_id") in ids:
                changes["content"] = _CLEARED
            if "tool_calls" in message:
                changes["tool_calls"] = [_emptied(call, emptied_ids) for call in message["tool_calls"]]
            edited.append(message | changes)
        return edited, len(ids)


Edit = Annotated[ClearThinking | ClearToolUses | Other, ByType()]


class Edited(NamedTuple):
    """A request after its edits, and a report of each edit that cleared something."""

    chat: Chat
    reports: list[Json]


class ContextManagement(Screened):
    place: ClassVar = "context_management."

    edits: Annotated[list[Edit], Field(max_length=MAX_EDITS, fail_fast=True)] = Field([])

    def apply(self, service: Service, chat: Chat, spared_ids: Set[str]) -> Edited:
        """Makes the edits in their order. The results of the calls in `spared_ids` are never cleared. It blocks."""
        reports = []
        size = _lazy_size(service, chat)
        for edit in self.edits:
            if isinstance(edit, Other):
                message = f"context_management.edits: the type {edit.type} is not supported"
                raise ApiError(400, message, "context_management")
            if isinstance(edit, ClearThinking):
                if not chat.template_options.get("keep_reasoning"):
                    chat = replace(chat, template_options={**chat.template_options, "keep_reasoning": True})
                    size = _lazy_size(service, chat)
                messages, num_cleared = edit.cleared(chat.messages)
                count_key = "cleared_thinking_turns"
                min_tokens = 0
            elif edit.is_triggered(service, chat, size):
                messages, num_cleared = edit.cleared(chat.messages, spared_ids)
                count_key = "cleared_tool_uses"
                min_tokens = edit.clear_at_least.value
            else:
                continue
            if num_cleared == 0 or messages == chat.messages:
                continue
            edited = replace(chat, messages=messages)
            edited_size = _lazy_size(service, edited)
            num_tokens = max(size() - edited_size(), 0)
            if num_tokens >= min_tokens:
                chat = edited
                size = edited_size
                reports.append({"type": edit.type, count_key: num_cleared, "cleared_input_tokens": num_tokens})
        return Edited(chat, reports)


def _lazy_size(service: Service, chat: Chat) -> Callable[[], int]:
    """Returns what gives a prompt's size, and renders it only the first time."""
    return cache(partial(prompt_size, service, chat))


def _calls(messages: list[Json]) -> list[Json]:
    return [call for message in messages for call in message.get("tool_calls", ())]


def _emptied(call: Json, ids: Set[str]) -> Json:
    """Returns a call without its arguments if it is one of these, and otherwise as it is."""
    if call["id"] not in ids:
        return call
    return call | {"function": call["function"] | {"arguments": {}}}
