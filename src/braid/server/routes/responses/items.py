"""The items of a response's input."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from braid.server.fields import Refusal, Screened
from braid.server.routes.responses.tools import Name, Reference, Tool
from braid.server.routes.unions import ByType, Other
from braid.server.wire import Body, Format, Items, Json


class _Part(Screened):
    place: ClassVar = "input[].content[]."
    harmless: ClassVar = frozenset({"prompt_cache_breakpoint"})


class Text(_Part):
    harmless: ClassVar = frozenset({"annotations", "logprobs", "parsed"})

    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class RefusalText(_Part):
    type: Literal["refusal"]
    refusal: str


class File(_Part):
    harmless: ClassVar = frozenset({"detail", "file_id", "file_url"})  # nothing is stored or fetched

    type: Literal["input_file"]
    filename: str = ""
    file_data: str = ""


Part = Annotated[Text | RefusalText | File | Other, ByType()]


class _Item(Screened):
    place: ClassVar = "input[]."
    harmless: ClassVar = frozenset({"async", "caller", "created_by", "id", "status"})


class Message(_Item):
    harmless: ClassVar = frozenset({"phase"})

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Items[Part]


class Reasoning(_Item):
    type: Literal["reasoning"]
    content: Items[Text] = Field([])
    summary: Items[Text] = Field([])
    encrypted_content: str = ""


class FunctionCall(_Item):
    harmless: ClassVar = frozenset({"parsed_arguments"})

    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: Name = ""
    arguments: str


class CustomCall(_Item):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: Name = ""
    input: str


class BuiltInCall(_Item):
    """A call of a shell, which has an action, or of `apply_patch`, which has an operation."""

    harmless: ClassVar = frozenset({"environment"})

    type: Literal["local_shell_call", "shell_call", "apply_patch_call"]
    call_id: str = ""
    action: Json = Field({})
    operation: Json = Field({})


class SearchCall(_Item):
    harmless: ClassVar = frozenset({"execution"})

    type: Literal["tool_search_call"]
    call_id: str = ""
    arguments: Any = None


class CallOutput(_Item):
    harmless: ClassVar = frozenset({"name", "namespace"})

    type: Literal[
        "function_call_output", "custom_tool_call_output", "local_shell_call_output", "apply_patch_call_output"
    ]
    id: str = ""  # the call's, for a local shell
    call_id: str = ""
    output: str | Items[Part] = ""
    status: str = ""


class SearchOutput(_Item):
    harmless: ClassVar = frozenset({"execution"})

    type: Literal["tool_search_output"]
    call_id: str = ""
    tools: Items[Tool]


class AdditionalTools(_Item):
    harmless: ClassVar = frozenset({"role"})

    type: Literal["additional_tools"]
    tools: Items[Tool]


class ReasoningUpdate(Screened):
    place: ClassVar = "reasoning."
    refused: ClassVar = {"experimental": Refusal("a reply ends with its request", neutral=({},))}

    effort: str | None = None


class NamedFormat(Format):
    """A format with its labels, which a response repeats. A schema is enforced whether it is strict or not."""

    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class TextUpdate(Screened):
    place: ClassVar = "text."

    format: NamedFormat | None = None


class ToolEntry(Body):
    definition: Tool | None = None
    reference: Reference | None = None


class ToolUpdate(Body):
    replace: Items[ToolEntry] | None = None
    add: Items[ToolEntry] = Field(default=[])
    remove: Items[Reference] = Field(default=[])


class ConfigurationUpdate(_Item):
    type: Literal["configuration_update"]
    reasoning: ReasoningUpdate = ReasoningUpdate()
    text: TextUpdate = TextUpdate()
    tools: ToolUpdate = ToolUpdate()


def _typed_reference(item: Any) -> Any:
    """Gives an item that is nothing but an id the type of a reference."""
    if isinstance(item, dict) and not item.get("type") and item.keys() - {"type"} == {"id"}:
        return item | {"type": "item_reference"}
    return item


Item = Annotated[
    Message
    | Reasoning
    | FunctionCall
    | CustomCall
    | BuiltInCall
    | SearchCall
    | CallOutput
    | SearchOutput
    | AdditionalTools
    | ConfigurationUpdate
    | Other,
    ByType(default="message"),
    BeforeValidator(_typed_reference),
]
