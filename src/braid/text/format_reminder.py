"""Tells a model that has its tools' results of the format in which it is to answer.

A grammar leaves such a model the choice between a call and the format. One that does not know the format wants prose,
finds both unlikely, and often calls again, for ever.
"""

import json
from typing import Any

from braid.config.sampling_params import StructuredOutputsParams


def with_format_reminder(
    messages: list[dict[str, Any]], outputs: StructuredOutputsParams | None
) -> list[dict[str, Any]]:
    """Returns the conversation with a last system message on a JSON format, if it ends in a tool's result."""
    if outputs is None or not messages or messages[-1].get("role") != "tool":
        return messages
    if outputs.json is None and not outputs.json_object:
        return messages
    schema = outputs.json or {"type": "object"}
    text = schema if isinstance(schema, str) else json.dumps(schema, ensure_ascii=False)
    reminder = f"When you answer instead of calling a function, write only JSON that fits this schema:\n{text}"
    return [*messages, {"role": "system", "content": reminder}]
