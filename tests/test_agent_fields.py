"""Every field and type that the SDKs can send to /v1/responses and /v1/messages has been decided on."""

import typing
from collections.abc import Iterable

import pytest
from anthropic.types import message_count_tokens_params as count_params
from anthropic.types import message_create_params as message_params
from anthropic.types.beta import message_count_tokens_params as beta_count_params
from anthropic.types.beta import message_create_params as beta_message_params
from openai.types.responses import input_token_count_params, response_create_params
from typing_extensions import is_typeddict

from braid.server.errors import ApiError
from braid.server.fields import Screened
from braid.server.routes.anthropic import MessagesBody
from braid.server.routes.anthropic import tools as anthropic_tools
from braid.server.routes.anthropic.body import CountBody
from braid.server.routes.responses import ResponsesBody
from braid.server.routes.responses.body import InputBody
from braid.server.routes.unions import Other, types_of
from braid.server.wire import Body

# The types that have no class of their own. As tools they are skipped or refused, and in a history rendered or noted.
GENERIC_TYPES = {
    # OpenAI's tools
    *("clock", "code_interpreter", "computer", "computer_use_preview", "file_search", "image_generation", "mcp"),
    *("programmatic_tool_calling", "video_read", "web_search", "web_search_2025_08_26", "web_search_preview"),
    "web_search_preview_2025_03_11",
    # OpenAI's items and parts
    *("clock_call", "clock_call_output", "code_interpreter_call", "compaction", "compaction_trigger", "computer_call"),
    *("computer_call_output", "current_time_reminder", "file_search_call", "image_generation_call", "item_reference"),
    *("mcp_approval_request", "mcp_approval_response", "mcp_call", "mcp_list_tools", "program", "program_output"),
    *("reasoning_deadline", "shell_call_output", "video_metadata_call", "video_metadata_call_output"),
    *("video_read_call", "video_read_call_output", "web_search_call"),
    *("input_audio", "input_image", "input_video_reference"),
    # Anthropic's blocks and edits
    *("advisor_tool_result", "bash_code_execution_tool_result", "browser_state", "code_execution_tool_result"),
    *("container_upload", "fallback", "image", "mcp_tool_listing", "text_editor_code_execution_tool_result"),
    *("web_fetch_tool_result", "web_search_tool_result", "compact_20260112"),
}


def leaves(annotation, is_wanted):
    """Returns the wanted classes in an annotation, through its unions, lists and wrappers."""
    if is_wanted(annotation):
        return [annotation]
    return [leaf for argument in typing.get_args(annotation) for leaf in leaves(argument, is_wanted)]


def is_body(annotation):
    return isinstance(annotation, type) and issubclass(annotation, Body)


def sdk_types_of(sdk_class):
    hint = typing.get_type_hints(sdk_class).get("type")
    return leaves(hint, lambda each: isinstance(each, str))


def undecided(sdk_class, body_class, seen):
    """Yields the fields and types, at any depth, that an SDK's class has and ours does not account for."""
    if (sdk_class, body_class) in seen:
        return
    seen.add((sdk_class, body_class))
    for name, hint in typing.get_type_hints(sdk_class).items():
        if issubclass(body_class, Screened) and name not in body_class.known:
            yield f"{sdk_class.__name__}.{name}"
        field = body_class.model_fields.get(name)
        ours = leaves(field.annotation, is_body) if field else []
        for inner in leaves(hint, is_typeddict) if ours else []:
            for kind in sdk_types_of(inner) or [None]:
                match = member_for(kind, ours)
                if match is not Other:
                    yield from undecided(inner, match, seen)
                elif kind not in GENERIC_TYPES:
                    yield f"the type {kind}"


def member_for(kind, members):
    named = [member for member in members if "type" in member.model_fields and kind in types_of(member)]
    return named[0] if named else members[-1]


@pytest.mark.parametrize(
    ("sdk_class", "body_class"),
    [
        (response_create_params.ResponseCreateParamsStreaming, ResponsesBody),
        (input_token_count_params.InputTokenCountParams, InputBody),
        (message_params.MessageCreateParamsStreaming, MessagesBody),
        (beta_message_params.MessageCreateParamsStreaming, MessagesBody),
        (count_params.MessageCountTokensParams, CountBody),
        (beta_count_params.MessageCountTokensParams, CountBody),
    ],
)
def test_every_field_is_honoured_harmless_or_refused(sdk_class, body_class):
    assert sorted(set(undecided(sdk_class, body_class, set()))) == []


def test_the_search_finds_what_is_missing():
    class Block(typing.TypedDict):
        type: typing.Literal["text", "hologram"]
        colour: str

    class Turn(typing.TypedDict):
        content: Iterable[Block]

    class Params(typing.TypedDict):
        messages: Iterable[Turn]

    assert set(undecided(Params, MessagesBody, set())) == {"Block.colour", "the type hologram"}


def test_only_anthropics_tools_that_need_eyes_are_refused():
    refused = set()
    for sdk_class in leaves(typing.get_type_hints(beta_message_params.MessageCreateParamsBase)["tools"], is_typeddict):
        for kind in sdk_types_of(sdk_class):
            tool = anthropic_tools.Tool(type=kind, name="any")
            try:
                tool.function()
            except ApiError:
                refused.add(tool.family)
    assert refused == {"browser_toolset", "computer", "computer_toolset"}
