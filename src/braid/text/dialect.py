"""What a chat template can express, and how its model writes reasoning and tool calls."""

import json
import re
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

from braid.errors import BraidError
from braid.text import template

THINK = "<think>"
THINK_END = "</think>"
CALL = "<tool_call>"
CALL_END = "</tool_call>"
CALL_LIST = "<|tool_call|>"
PYTHON_TAG = "<|python_tag|>"
MARKERS = (THINK, THINK_END, CALL, CALL_END, CALL_LIST, PYTHON_TAG)  # those that may be control tokens
FUNCTION = "<function="
RESPONSE = "<response>"
RESPONSE_END = "</response>"

# How a model writes its tool calls:
#   json       <tool_call>{"name": ..., "arguments": {...}}</tool_call>, once for each call
#   xml        <tool_call><function=NAME><parameter=KEY>VALUE</parameter>...</function></tool_call>, likewise
#   json_list  <|tool_call|>[{"name": ..., "arguments": {...}}, ...], with all the calls in one list
#   bare_json  {"name": ..., "parameters": {...}} as the whole answer, perhaps after <|python_tag|>
CallForm = Literal["json", "xml", "json_list", "bare_json"]

# Where a reply starts: inside its reasoning, where it may still begin with THINK, or in its answer.
Start = Literal["thinking", "open", "answer"]

Tools = Sequence[Mapping[str, Any]]  # as OpenAI has them: {"type": "function", "function": {"name", "parameters"}}


def strict_names(tools: Tools) -> set[str]:
    """Returns the names of the tools whose calls must fit their schemas even if the model is free not to call."""
    return {tool["function"]["name"] for tool in tools if tool["function"].get("strict")}


@dataclass(frozen=True)
class Dialect:
    """The conventions of one chat template and its model."""

    call_form: CallForm = "json"
    padding: str = "\n"  # on both sides of an XML value
    reasons: bool = False  # the model may write its reasoning between THINK and THINK_END
    lists_tools: bool = False  # the template tells the model of the tools
    writes_calls: bool = False  # the template writes out the calls of earlier turns
    takes_late_system: bool = True  # the template keeps system messages after the first message
    wraps_answer: bool = False  # the model may write its answer between RESPONSE and RESPONSE_END

    @property
    def arguments_key(self) -> str:
        """The key of the arguments in a JSON call."""
        return "parameters" if self.call_form == "bare_json" else "arguments"

    @property
    def call_markers(self) -> tuple[str, ...]:
        """The markers that say that calls follow. Models of every form also fall back on CALL."""
        return (CALL_LIST, CALL) if self.call_form == "json_list" else (CALL,)

    def json_head(self, names: Set[str]) -> str:
        """Returns the regular expression for a JSON call to one of these functions, up to its arguments."""
        spellings = "|".join(re.escape(json.dumps(name, ensure_ascii=False)) for name in sorted(names))
        keys = "|".join(sorted({"arguments", self.arguments_key}))
        return rf'\{{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*(?:{spellings})\s*,\s*"(?:{keys})"\s*:'

    def start_after(self, prompt: str, continued: str | None = None) -> Start:
        """Returns where the reply to a prompt starts. `continued` is the reply so far, if the prompt ends in one."""
        prompt = prompt.rstrip()
        if prompt.endswith(THINK):
            return "thinking"
        if continued is not None:
            is_in_reasoning = continued.rfind(THINK) > continued.rfind(THINK_END)
            return "thinking" if is_in_reasoning else "answer"
        if self.reasons and not prompt.endswith(THINK_END):
            return "open"
        return "answer"

    def write_calls(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """Returns calls as the model writes them, for a template that drops them. No XML template does."""
        objects = [
            json.dumps({"name": call["name"], self.arguments_key: call["arguments"]}, ensure_ascii=False)
            for call in calls
        ]
        if self.call_form == "bare_json":
            return "; ".join(objects)
        if self.call_form == "json_list":
            return f"{CALL_LIST}[{', '.join(objects)}]"
        return "\n".join(f"{CALL}\n{text}\n{CALL_END}" for text in objects)

    def describe_tools(self, tools: Tools) -> str:
        """Returns instructions that tell the model of the tools, for a template that has no place for them."""
        listed = "\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
        example = self.write_calls([{"name": "NAME", "arguments": {"PARAMETER": "VALUE"}}])
        return f"You can call these functions:\n{listed}\n\nTo call one, write:\n{example}"


_QUESTION = {"role": "user", "content": "Question"}


@lru_cache(maxsize=16)
def detect(source: str) -> Dialect:
    """Finds the dialect of a chat template, by reading its source and trying it on small conversations."""
    with_call = _render_call(source)
    return Dialect(
        call_form=_call_form(source, with_call),
        padding="" if "<parameter=key>Value" in with_call else "\n",
        reasons=THINK in source or THINK_END in source,
        lists_tools=_lists_tools(source),
        writes_calls="probe_call" in with_call,
        takes_late_system=_takes_late_system(source),
        wraps_answer=RESPONSE in source and RESPONSE_END in source,
    )


def _call_form(source: str, with_call: str) -> CallForm:
    if FUNCTION in source:
        return "xml"
    if CALL_LIST in source:
        return "json_list"
    if CALL not in source and re.search(r'"probe_call",\s*"parameters"', with_call):
        return "bare_json"
    return "json"


def _render(source: str, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
    """Returns the prompt for a conversation, or "" if the template refuses it."""
    try:
        return template.render(source, {"messages": messages, "bos_token": "", "eos_token": "", **variables})
    except BraidError:
        return ""


def _render_call(source: str) -> str:
    """Returns the prompt for a conversation in which the model has called probe_call(key="Value")."""
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "probe_call", "arguments": {"key": "Value"}}}
    return _render(source, (_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}))


def _lists_tools(source: str) -> bool:
    function = {"name": "probe_function", "description": "", "parameters": {"type": "object", "properties": {}}}
    return "probe_function" in _render(source, (_QUESTION,), tools=[{"type": "function", "function": function}])


def _takes_late_system(source: str) -> bool:
    systems = [{"role": "system", "content": f"Rule{number}"} for number in range(3)]
    prompt = _render(source, (systems[0], systems[1], _QUESTION, systems[2], _QUESTION))
    return all(message["content"] in prompt for message in systems)
