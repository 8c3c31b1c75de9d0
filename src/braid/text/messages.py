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
    """Checks a conversation, and returns a copy in which all content is text and all arguments are objects."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise BraidError("messages must be a list with at least one message")
    return [_message(f"messages[{index}]", message) for index, message in enumerate(messages)]


def _message(name: str, message: object) -> dict[str, Any]:
    """Returns one message, normalized. Here and below, `name` is what an error calls the value."""
    if not isinstance(message, Mapping):
        raise BraidError(f"{name} must be an object with a role and content")
    role = check.text(f"{name}.role", message.get("role"))
    content = message.get("content")
    if isinstance(content, list):
        content = "\n".join(_part_text(f"{name}.content[{index}]", part) for index, part in enumerate(content))
    elif content is None and role == "assistant":
        content = ""
    result = {**message, "content": check.text(f"{name}.content", content)}
    if role == "developer":
        result["role"] = "system"
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    if isinstance(reasoning, str):
        result["reasoning_content"] = reasoning
    calls = message.get("tool_calls")
    if calls:
        if not isinstance(calls, Sequence):
            raise BraidError(f"{name}.tool_calls must be a list")
        result["tool_calls"] = [_call(f"{name}.tool_calls[{index}]", call) for index, call in enumerate(calls)]
    return result


def _part_text(name: str, part: object) -> str:
    if not isinstance(part, Mapping):
        return check.text(name, part)
    check.choice(f"{name}.type", part.get("type"), ("text",))
    return check.text(f"{name}.text", part.get("text"))


def _call(name: str, call: object) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(call, Mapping) or not isinstance(function, Mapping):
        raise BraidError(f"{name} must be an object with a function")
    function_name = check.text(f"{name}.function.name", function.get("name"))
    arguments = _arguments(function.get("arguments") or {})
    return {**call, "function": {"name": function_name, "arguments": arguments}}


def _arguments(given: object) -> Mapping[str, Any]:
    """Returns a call's arguments as the object that templates take. Clients send them as a JSON string.

    A call that was cut short has no valid JSON, and must not make the rest of the conversation impossible.
    """
    arguments = given
    if isinstance(given, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(given)
    if isinstance(arguments, Mapping):
        return arguments
    return {"unparsed_arguments": given}


def adapt(messages: list[dict[str, Any]], tools: Tools | None, dialect: Dialect) -> list[dict[str, Any]]:
    """Returns the conversation with what the template would drop or refuse written into the messages' text."""
    if tools and not dialect.lists_tools:
        messages = _with_system_text(messages, dialect.describe_tools(tools))
    if not dialect.writes_calls:
        messages = [_with_calls_as_text(message, dialect) for message in messages]
    if not dialect.takes_late_system:
        messages = _without_late_system(messages)
    return messages


def _with_system_text(messages: list[dict[str, Any]], text: str) -> list[dict[str, Any]]:
    """Adds text to the system message that opens the conversation, or opens it with one."""
    first, *others = messages
    if first["role"] == "system":
        return [{"role": "system", "content": f"{first['content']}\n\n{text}"}, *others]
    return [{"role": "system", "content": text}, *messages]


def _with_calls_as_text(message: dict[str, Any], dialect: Dialect) -> dict[str, Any]:
    if not message.get("tool_calls"):
        return message
    calls = dialect.write_calls([call["function"] for call in message["tool_calls"]])
    return {**message, "content": message["content"] + calls}


def _without_late_system(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Joins the system messages that open the conversation, and gives the later ones another role."""
    adapted = messages[:1]
    for message in messages[1:]:
        previous = adapted[-1]
        if message["role"] != "system":
            adapted.append(message)
        elif previous["role"] == "system":
            adapted[-1] = {**previous, "content": f"{previous['content']}\n\n{message['content']}"}
        else:
            # The message stays in its place, so that earlier turns keep their tokens. Among tool results a user turn
            # would not do: it makes templates drop the reasoning before it.
            role = "tool" if previous["role"] == "tool" else "user"
            adapted.append({**message, "role": role})
    return adapted
