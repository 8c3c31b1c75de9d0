"""What the tests of /v1/responses and /v1/messages share."""

import json

from servers import JSON_TEMPLATE, serving

SCHEMA = {"type": "object", "properties": {"word": {"type": "string", "enum": ["oak", "ash"]}}, "required": ["word"]}


def serving_agents(folder):
    """Serves a tiny model with a context of 1,024 tokens, each of which is a byte."""
    return serving(folder, "--chat-template", JSON_TEMPLATE, "--max-model-len=1024", "--num-threads=1")


def calls(*names_and_arguments):
    """Returns calls as the model writes them."""
    objects = [json.dumps({"name": name, "arguments": arguments}) for name, arguments in names_and_arguments]
    return "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in objects)


def shown(message):
    """Returns the text of a chat message."""
    content = message["content"]
    return content if isinstance(content, str) else "".join(part["text"] for part in content)
