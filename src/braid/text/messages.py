"""Conversations in OpenAI's form, checked and put into the form that templates expect."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from braid.core import validation as check
from braid.errors import BraidError
from braid.text.dialect import Dialect, Tools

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
    result["role"] = "system" if message["role"] == "developer" else message["role"]
    if isinstance(reasoning := message.get("reasoning_content") or message.get("reasoning"), str):
        result["reasoning_content"] = reasoning
    if calls := message.get("tool_calls"):
        if not isinstance(calls, Sequence):
            raise BraidError(f"{name}.tool_calls must be a list")
        result["tool_calls"] = [_call(f"{name}.tool_calls[{index}]", call) for index, call in enumerate(calls)]
    return result


def _part(name: str, part: object) -> str:
    if not isinstance(part, Mapping):
        return check.text(name, part)
    check.choice(f"{name}.type", part.get("type"), ("text",))
    return check.text(f"{name}.text", part.get("text"))


def _call(name: str, call: object) -> dict[str, Any]:
    """Clients send a call's arguments as a JSON string, and templates take an object. A call that was cut short has
    none, and must not make the rest of the conversation impossible."""
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(call, Mapping) or not isinstance(function, Mapping):
        raise BraidError(f"{name} must be an object with a function")
    arguments = given = function.get("arguments") or {}
    if isinstance(given, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(given)
    arguments = arguments if isinstance(arguments, Mapping) else {"unparsed_arguments": given}
    return {
        **call,
        "function": {"name": check.text(f"{name}.function.name", function.get("name")), "arguments": arguments},
    }


def adapt(messages: list[dict[str, Any]], tools: Tools | None, dialect: Dialect) -> list[dict[str, Any]]:
    """Writes into the messages' text what the template would drop or refuse."""
    if tools and not dialect.lists_tools:
        first, described = messages[0], dialect.describe_tools(tools)
        is_system = first["role"] == "system"
        messages = [
            {"role": "system", "content": f"{first['content']}\n\n" * is_system + described},
            *messages[is_system:],
        ]
    adapted: list[dict[str, Any]] = []
    for message in messages:
        if message.get("tool_calls") and not dialect.writes_calls:
            calls = dialect.write_calls([call["function"] for call in message["tool_calls"]])
            message = {**message, "content": message["content"] + calls}
        if message["role"] == "system" and adapted and not dialect.takes_late_system:
            if adapted[-1]["role"] == "system":
                adapted[-1] = {**adapted[-1], "content": f"{adapted[-1]['content']}\n\n{message['content']}"}
                continue
            # It stays in its place, so that earlier turns keep their tokens. Among tool results a user turn would not
            # do: it makes templates drop the reasoning before it.
            message = {**message, "role": "tool" if adapted[-1]["role"] == "tool" else "user"}
        adapted.append(message)
    return adapted
