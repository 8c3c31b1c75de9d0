"""The turns of an Anthropic conversation, and the blocks that they are made of."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from braid.server.fields import Screened
from braid.server.routes.anthropic.tools import Tool
from braid.server.routes.unions import ByType, Other
from braid.server.wire import Body, Items, Json


class _Block(Screened):
    place: ClassVar = "messages[].content[]."
    harmless: ClassVar = frozenset({"cache_control"})


class Text(_Block):
    harmless: ClassVar = frozenset({"citations", "parsed_output"})

    type: Literal["text"]
    text: str


class Source(Body):
    """Where a document's content is. Only "text" and "content" have it in a form that a text model reads."""

    type: str
    data: str = ""
    content: str | Items[Annotated[Text | Other, ByType()]] = ""


class Citations(Body):
    enabled: bool = False


class Document(_Block):
    type: Literal["document"]
    source: Source
    title: str = ""
    context: str = ""
    citations: Citations = Citations()


class SearchResult(_Block):
    type: Literal["search_result"]
    source: str = ""
    title: str = ""
    content: Items[Text] = Field([])
    citations: Citations = Citations()


class ToolReference(_Block):
    type: Literal["tool_reference"]
    tool_name: str


class Thinking(_Block):
    harmless: ClassVar = frozenset({"data"})  # of redacted thinking, which only Anthropic can read

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""


class ToolUse(_Block):
    harmless: ClassVar = frozenset({"caller", "server_name", "toolset_name"})

    type: Literal["tool_use", "server_tool_use", "mcp_tool_use"]
    id: str
    name: str
    input: Json


ResultPart = Annotated[Text | Document | SearchResult | ToolReference | Other, ByType()]


class ToolResult(_Block):
    harmless: ClassVar = frozenset({"toolset_name"})

    type: Literal["tool_result", "mcp_tool_result"]
    tool_use_id: str
    content: str | Items[ResultPart] = ""
    is_error: bool = False
    status: Literal["running", "completed", "failed"] = "completed"


class FoundTools(Body):
    tool_references: Items[ToolReference] = Field([])
    error_code: str = ""


class ToolSearchResult(_Block):
    type: Literal["tool_search_tool_result"]
    tool_use_id: str
    content: FoundTools


class ChangedTool(Body):
    """A tool's name or its definition. The tools of an MCP server, which Anthropic would call, have other types."""

    type: str
    name: str = ""
    definition: Tool | None = None


class ToolChange(_Block):
    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool


class Compaction(_Block):
    """A summary that takes the place of all that came before it. One without content has failed."""

    harmless: ClassVar = frozenset({"encrypted_content", "signature"})

    type: Literal["compaction"]
    content: str = ""
    tool_changes: Items[ToolChange] = Field([])


ContentBlock = Annotated[
    Text
    | Document
    | SearchResult
    | ToolReference
    | Thinking
    | ToolUse
    | ToolResult
    | ToolSearchResult
    | ToolChange
    | Compaction
    | Other,
    ByType(),
]


class TurnConfig(Screened):
    place: ClassVar = "messages[].output_config."

    effort: str | None = None


class Turn(Screened):
    place: ClassVar = "messages[]."

    role: Literal["user", "assistant", "system"]
    content: str | Items[ContentBlock] = ""
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: TurnConfig = TurnConfig()

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if self.role != "system" and "content" not in self.model_fields_set:
            raise ValueError("content is required")
        return self

    def blocks(self) -> list[ContentBlock]:
        if isinstance(self.content, str):
            return [Text(type="text", text=self.content)]
        return self.content
