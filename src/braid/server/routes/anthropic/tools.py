"""Anthropic's tools as functions. The client runs its own and some built-in ones, and Anthropic's servers the rest."""

import json
import re
from typing import Annotated, ClassVar

from pydantic import Field

from braid.server.errors import ApiError
from braid.server.fields import Screened, note_ignored
from braid.server.routes.toolbox import Toolbox, object_schema
from braid.server.wire import Int, Items, Json

_VERSION = re.compile(r"_\d{8}$")
_SEARCHES = frozenset({"tool_search_tool_bm25", "tool_search_tool_regex"})
_HOSTED = _SEARCHES | {"advisor", "code_execution", "mcp_toolset", "web_fetch", "web_search"}
_EDITORS_WITH_UNDO = ("text_editor_20241022", "text_editor_20250124")
_FIRST_EDITOR_WITH_INSERT_TEXT = "text_editor_20250728"

_TEXT = {"type": "string"}
_INTEGER = {"type": "integer"}
_FILE_PARAMETERS: Json = {
    "view_range": {"type": "array", "items": _INTEGER, "description": "For view: the first and last line, from 1"},
    "file_text": _TEXT | {"description": "For create: the whole file"},
    "old_str": _TEXT | {"description": "For str_replace: text that occurs exactly once in the file"},
    "new_str": _TEXT | {"description": "For str_replace: what takes its place"},
    "insert_line": _INTEGER | {"description": "For insert: the line after which the text goes, or 0"},
    "insert_text": _TEXT | {"description": "For insert: the text"},
}
_FILE_COMMANDS = ["view", "create", "str_replace", "insert"]


class Tool(Screened):
    """A tool of any type. A built-in one has a version in its type, and no schema."""

    place: ClassVar = "tools[]."
    harmless: ClassVar = frozenset(
        {"allowed_callers", "cache_control", "eager_input_streaming"}
        | {"max_characters"}  # the client cuts the files that it shows
        # The rest belong to tools that are skipped or refused as a whole.
        | {"allowed_domains", "blocked_domains", "caching", "citations", "configs", "default_config", "max_tokens"}
        | {"max_content_tokens", "max_uses", "mcp_server_name", "model", "response_inclusion", "tools", "url_sources"}
        | {"use_cache", "user_location", "display_height_px", "display_number", "display_width_px", "enable_zoom"}
    )

    type: Annotated[str, Field(max_length=100)] = "custom"
    name: str = ""
    description: str | None = None
    input_schema: Json | None = None
    input_examples: Items[Json] = Field([])
    defer_loading: bool = False
    strict: bool = False
    max_wait_seconds: Int | None = None

    @property
    def family(self) -> str:
        """The type without its version."""
        return _VERSION.sub("", self.type)

    def function(self) -> Json | None:
        """Returns the tool as a function, or None if it runs on Anthropic's servers."""
        if self.family in _HOSTED:
            note_ignored(f"tools[].{self.family}")
            return None
        description, parameters = self._definition()
        if not self.name:
            raise ApiError(400, f"tools: a tool of the type {self.type} needs a name", "tools")
        if self.input_examples:
            examples = "\n".join(json.dumps(example, ensure_ascii=False) for example in self.input_examples)
            description = f"{description or ''}\n\nExamples of arguments:\n{examples}".lstrip()
        function: Json = {"name": self.name}
        if description is not None:
            function["description"] = description
        function["parameters"] = parameters
        if self.strict:
            function["strict"] = True
        return function

    def _definition(self) -> tuple[str | None, Json]:
        """Returns the description and the schema, which for a built-in tool only Anthropic's models know by heart."""
        if self.input_schema is not None or self.type == "custom":
            return self.description, self.input_schema or {"type": "object", "properties": {}}
        if self.family == "bash":
            schema = object_schema({}, command=_TEXT, restart={"type": "boolean"})
            return "Runs a command in a bash shell that keeps its state between calls, or restarts that shell.", schema
        if self.family == "text_editor":
            return "Shows a file or a directory, creates a file, or edits one.", self._editor_schema()
        if self.family == "memory":
            command = _TEXT | {"enum": [*_FILE_COMMANDS, "delete", "rename"]}
            schema = object_schema({"command": command}, path=_TEXT, **_FILE_PARAMETERS, old_path=_TEXT, new_path=_TEXT)
            return "Reads and edits your notes under /memories, which outlast this conversation.", schema
        if self.family == "wait":
            limit = f" A wait lasts at most {self.max_wait_seconds} seconds." if self.max_wait_seconds else ""
            return f"Waits until a running tool call has a result.{limit}", object_schema({}, timeout_seconds=_INTEGER)
        message = f"tools: the type {self.type} is not supported; give the tool an input_schema of your own"
        raise ApiError(400, message, "tools")

    def _editor_schema(self) -> Json:
        commands = _FILE_COMMANDS
        parameters = dict(_FILE_PARAMETERS)
        if self.type in _EDITORS_WITH_UNDO:
            commands = [*commands, "undo_edit"]
        if self.type < _FIRST_EDITOR_WITH_INSERT_TEXT:
            del parameters["insert_text"]
            parameters["new_str"] = _TEXT | {"description": "For str_replace and insert: the new text"}
        return object_schema({"command": _TEXT | {"enum": commands}, "path": _TEXT}, **parameters)


def toolbox_of(tools: list[Tool]) -> Toolbox:
    """Returns the request's tools. Deferred ones wait to be referenced, unless nothing here could find them."""
    toolbox = Toolbox()
    defined = []
    for tool in tools:
        function = tool.function()
        if function is not None:
            toolbox.define(function)
            defined.append(tool)
    has_hosted_search = any(tool.family in _SEARCHES for tool in tools)
    can_search = not has_hosted_search and not all(tool.defer_loading for tool in defined)
    toolbox.list_at_head(tool.name for tool in defined if not (tool.defer_loading and can_search))
    return toolbox
