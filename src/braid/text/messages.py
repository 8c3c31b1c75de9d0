"""Conversations in OpenAI's form, checked and put into the form that templates expect."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from braid import validation as check
from braid.errors import BraidError

Message = Mapping[str, Any]


def normalize(messages: Sequence[Message]) -> list[dict[str, Any]]:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise BraidError("messages must be a list with at least one message")
    return [_message(f"messages[{index}]", message) for index, message in enumerate(messages)]


def _message(name: str, message: object) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise BraidError(f"{name} must be an object with a role and content")
    check.text(f"{name}.role", message.get("role"))
    content = message.get("content")
    if isinstance(content, list):
        content = "\n".join(_part(f"{name}.content[{index}]", part) for index, part in enumerate(content))
    elif content is None and message["role"] == "assistant":
        content = ""
    result = {**message, "content": check.text(f"{name}.content", content)}
    if isinstance(calls := message.get("tool_calls"), list):
        result["tool_calls"] = [_call(call) for call in calls]
    return result


def _part(name: str, part: object) -> str:
    if not isinstance(part, Mapping):
        return check.text(name, part)
    check.choice(f"{name}.type", part.get("type"), ("text",))
    return check.text(f"{name}.text", part.get("text"))


def _call(call: Any) -> Any:
    """Clients send a call's arguments as a JSON string, and templates take an object."""
    with suppress(TypeError, KeyError, ValueError):
        return {**call, "function": {**call["function"], "arguments": json.loads(call["function"]["arguments"])}}
    return call
