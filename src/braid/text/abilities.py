"""Which shapes of conversation a chat template takes, found by trying it on small ones."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from braid.text import template

_QUESTION = {"role": "user", "content": "Question"}
_SHORT_IDS = ("abcdefghi", "jklmnopqr")
_LONG_ID = "call_0123456789abcdef"
_DEFAULT_SEPARATOR = "\n"


@dataclass(frozen=True, kw_only=True)
class Abilities:
    """What one chat template writes into the prompt, and neither drops nor refuses."""

    takes_system: bool
    takes_results: bool  # messages of the role "tool"
    takes_documents: bool
    needs_single_calls: bool  # at most one in a message
    needs_short_ids: bool  # of calls: nine letters and digits
    part_separator: str  # between the text parts of a message


@lru_cache(maxsize=16)
def find_abilities(source: str) -> Abilities:
    """Finds what a chat template takes."""
    with_system = template.probe(source, [{"role": "system", "content": "ProbeRule"}, _QUESTION])
    with_documents = template.probe(source, [_QUESTION], documents=[{"title": "Title", "text": "ProbeDocument"}])
    with_one_call = _probe_calls(source, _SHORT_IDS[:1])
    with_two_calls = _probe_calls(source, _SHORT_IDS)
    return Abilities(
        # A template that fails on a lone question needs something that a probe lacks, and shows nothing here.
        takes_system="ProbeRule" in with_system or "Question" not in template.probe(source, [_QUESTION]),
        takes_results="ProbeResult" in with_one_call or "Question" not in template.probe(source, [_QUESTION]),
        takes_documents="ProbeDocument" in with_documents,
        needs_single_calls="probe_call0" in with_one_call and "probe_call1" not in with_two_calls,
        needs_short_ids=bool(with_one_call) and not _probe_calls(source, (_LONG_ID,)),
        part_separator=_part_separator(source),
    )


def _probe_calls(source: str, ids: tuple[str, ...]) -> str:
    """Returns the prompt for a conversation in which the model has made calls with these ids, and got the results."""
    calls = []
    results: list[dict[str, Any]] = []
    for number, id in enumerate(ids):
        name = f"probe_call{number}"
        calls.append({"id": id, "type": "function", "function": {"name": name, "arguments": {"key": "Value"}}})
        results.append({"role": "tool", "tool_call_id": id, "content": "ProbeResult"})
    return template.probe(source, [_QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}, *results])


def _part_separator(source: str) -> str:
    parts = [{"type": "text", "text": text} for text in ("FirstPart", "SecondPart")]
    joined = re.search(r"FirstPart(\s*)SecondPart", template.probe(source, [{"role": "user", "content": parts}]))
    return joined[1] if joined else _DEFAULT_SEPARATOR
