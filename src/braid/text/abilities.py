"""Which shapes of conversation a chat template takes, found by trying it on small ones."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from braid.text import template

_QUESTION = {"role": "user", "content": "Question"}
_ANSWER = {"role": "assistant", "content": "Answer"}
_TOOL = {"type": "function", "function": {"name": "probe_tool", "description": "", "parameters": {"properties": {}}}}
_SHORT_IDS = ("abcdefghi", "jklmnopqr")
_LONG_ID = "call_0123456789abcdef"
_DEFAULT_SEPARATOR = "\n"


@dataclass(frozen=True, kw_only=True)
class Abilities:
    """What one chat template writes into the prompt, and neither drops nor refuses."""

    takes_system: bool
    takes_results: bool  # messages of the role "tool"
    takes_orphans: bool  # results that follow no call
    takes_documents: bool
    mistakes_opening: bool  # given tools, it takes the first message for the user's, whoever wrote it
    needs_single_calls: bool  # at most one in a message
    needs_short_ids: bool  # of calls: nine letters and digits
    part_separator: str  # between the text parts of a message


@lru_cache(maxsize=16)
def find_abilities(source: str) -> Abilities:
    """Finds what a chat template takes."""
    with_system = template.probe(source, [{"role": "system", "content": "ProbeRule"}, _QUESTION])
    with_documents = template.probe(source, [_QUESTION], documents=[{"title": "Title", "text": "ProbeDocument"}])
    with_orphan = template.probe(source, [_QUESTION, _ANSWER, _result(_SHORT_IDS[0])])
    with_opening_call = template.probe(source, [_calling(_SHORT_IDS[:1]), _result(_SHORT_IDS[0])], tools=[_TOOL])
    # A template that fails on a lone question needs something that a probe lacks, and so shows nothing.
    is_unknown = "Question" not in template.probe(source, [_QUESTION])
    with_one_call = _probe_calls(source, _SHORT_IDS[:1])
    with_two_calls = _probe_calls(source, _SHORT_IDS)
    return Abilities(
        takes_system="ProbeRule" in with_system or is_unknown,
        takes_results="ProbeResult" in with_one_call or is_unknown,
        takes_orphans="ProbeResult" in with_orphan or is_unknown,
        takes_documents="ProbeDocument" in with_documents,
        mistakes_opening=bool(with_opening_call)
        and "probe_call0" in with_one_call
        and "probe_call0" not in with_opening_call,
        needs_single_calls="probe_call0" in with_one_call and "probe_call1" not in with_two_calls,
        needs_short_ids=bool(with_one_call) and not _probe_calls(source, (_LONG_ID,)),
        part_separator=_part_separator(source),
    )


def _probe_calls(source: str, ids: tuple[str, ...]) -> str:
    """Returns the prompt for a conversation in which the model has made calls with these ids, and got the results."""
    return template.probe(source, [_QUESTION, _calling(ids), *map(_result, ids)])


def _calling(ids: tuple[str, ...]) -> dict[str, Any]:
    calls = [
        {"id": id, "type": "function", "function": {"name": f"probe_call{number}", "arguments": {"key": "Value"}}}
        for number, id in enumerate(ids)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _result(id: str) -> dict[str, Any]:
    return {"role": "tool", "tool_call_id": id, "content": "ProbeResult"}


def _part_separator(source: str) -> str:
    parts = [{"type": "text", "text": text} for text in ("FirstPart", "SecondPart")]
    joined = re.search(r"FirstPart(\s*)SecondPart", template.probe(source, [{"role": "user", "content": parts}]))
    return joined[1] if joined else _DEFAULT_SEPARATOR
