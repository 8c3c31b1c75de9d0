"""What a chat template can express, and how its model writes reasoning and tool calls."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

from braid.errors import BraidError
from braid.text import template

THINK, THINK_END, CALL, CALL_END = "<think>", "</think>", "<tool_call>", "</tool_call>"
CALL_LIST = "<|tool_call|>"
MARKERS = (THINK, THINK_END, CALL, CALL_END, CALL_LIST)

CallForm = Literal["json", "xml", "json_list"]
Start = Literal["thinking", "open", "answer"]  # of a reply; an open one may begin with THINK

Tools = Sequence[Mapping[str, Any]]  # as OpenAI has them: {"type": "function", "function": {"name", "parameters"}}


@dataclass(frozen=True)
class Dialect:
    call_form: CallForm = "json"
    padding: str = "\n"  # on both sides of an XML value
    reasons: bool = False
    lists_tools: bool = False
    writes_calls: bool = False
    takes_late_system: bool = True

    def start_after(self, prompt: str, continued: str | None = None) -> Start:
        """`continued` is the reply so far, if the prompt ends inside one."""
        if prompt.rstrip().endswith(THINK) or (continued and continued.rfind(THINK) > continued.rfind(THINK_END)):
            return "thinking"
        return "open" if self.reasons and continued is None and not prompt.rstrip().endswith(THINK_END) else "answer"

    def write_calls(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """For a template that drops them, which is never an XML one."""
        objects = [
            json.dumps({"name": each["name"], "arguments": each["arguments"]}, ensure_ascii=False) for each in calls
        ]
        if self.call_form == "json_list":
            return f"{CALL_LIST}[{', '.join(objects)}]"
        return "\n".join(f"{CALL}\n{each}\n{CALL_END}" for each in objects)

    def describe_tools(self, tools: Tools) -> str:
        """For a template that has no place for them."""
        listed = "\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
        example = self.write_calls([{"name": "NAME", "arguments": {"PARAMETER": "VALUE"}}])
        return f"You can call these functions:\n{listed}\n\nTo call one, write:\n{example}"


@lru_cache(maxsize=16)
def detect(source: str) -> Dialect:
    """Tries the template on small conversations."""

    def rendered(*messages: Mapping[str, Any], **variables: Any) -> str:
        try:
            return template.render(source, {"messages": messages, "bos_token": "", "eos_token": "", **variables})
        except BraidError:
            return ""

    question = {"role": "user", "content": "Question"}
    systems = [{"role": "system", "content": f"Rule{number}"} for number in range(3)]
    with_systems = rendered(systems[0], systems[1], question, systems[2], question)
    function = {"name": "probe_function", "description": "", "parameters": {"type": "object", "properties": {}}}
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "probe_call", "arguments": {"key": "Value"}}}
    with_call = rendered(question, {"role": "assistant", "content": "", "tool_calls": [call]})
    return Dialect(
        call_form="xml" if "<function=" in source else "json_list" if CALL_LIST in source else "json",
        padding="" if re.search("<parameter=key>Value", with_call) else "\n",
        reasons=THINK in source or THINK_END in source,
        lists_tools="probe_function" in rendered(question, tools=[{"type": "function", "function": function}]),
        writes_calls="probe_call" in with_call,
        takes_late_system=all(each["content"] in with_systems for each in systems),
    )
