"""Divides a reply into reasoning, content and tool calls as it arrives. How the text is cut changes nothing."""

import re
from collections.abc import Iterator

from braid.text.call_parsers import CallParser, Part, Reader, parser_for, unfinished
from braid.text.dialect import CALL, CALL_END, CALL_LIST, THINK, THINK_END, Dialect, Start, Tools

_OPENING = r"<tool_call>\s*(?:\{|<function=)(?:(?!</think>|</tool_call>).)*+"
_WHOLE_CALLS = re.compile(rf"(?:\s*{_OPENING}{CALL_END})*+\s*", re.DOTALL)
_CALLS_BEGUN = re.compile(rf"(?:\s*{_OPENING}{CALL_END})*+(?:\s*{_OPENING}(?={THINK_END}))?", re.DOTALL)
_OPEN_CALL = re.compile(rf"(?:\s*{_OPENING}{CALL_END})*+\s*{_OPENING}", re.DOTALL)


def _may_end_in_calls(text: str) -> bool:
    """Whether reasoning from a call marker on can still turn out to be nothing but calls."""
    calls = _WHOLE_CALLS.match(text)
    rest = text[calls.end() :] if calls else text
    if rest.startswith(CALL):
        return "<function=".startswith(rest[len(CALL) :].lstrip()) or bool(re.fullmatch(_OPENING, rest, re.DOTALL))
    return CALL.startswith(rest) or THINK_END.startswith(rest) or rest.rstrip() == THINK_END


class ReplyParser(Reader):
    def __init__(self, dialect: Dialect, start: Start, tools: Tools) -> None:
        self._dialect, self._tools = dialect, tools
        self._markers = (CALL, CALL_LIST)[: 1 + (dialect.call_form == "json_list")] if tools else ()
        self._state: Start | CallParser = start
        self._is_in_thought_call = False
        self._skipped = "\n" * (start == "thinking")  # characters to drop from the beginning of what comes next

    @property
    def is_thinking(self) -> bool:
        return self._state == "thinking"

    def feed(self, text: str) -> list[Part]:
        self._text += text
        if self._is_in_thought_call and ">" not in text:  # only a tag can change that, so it is not read again
            return []
        return [part for part in self._parse(final=False) if part.text]

    def finish(self, is_complete: bool) -> list[Part]:
        """A reply that is not complete was cut off, and a call in it stays unfinished."""
        parts = self._calls_in_reasoning() if self._state == "thinking" and is_complete else []
        parts += self._parse(final=True)
        if isinstance(self._state, CallParser):
            parts += self._state.finish(is_complete)
        return [part for part in parts if part.text]

    def _parse(self, final: bool) -> Iterator[Part]:
        while True:
            if self._skipped:
                self._text = self._text.lstrip(self._skipped)
                self._skipped *= not self._text
            before = (self._state, len(self._text))
            if isinstance(self._state, CallParser):
                yield from self._call(self._state)
            else:
                yield from {"open": self._open, "thinking": self._thinking, "answer": self._answer}[self._state](final)
            if (self._state, len(self._text)) == before:
                return

    def _until(self, markers: tuple[str, ...], blanks: str, final: bool) -> tuple[str, str | None]:
        """Takes the text before the first marker, less the blanks that may lead up to one."""
        found = min(((at, marker) for marker in markers if (at := self._text.find(marker)) >= 0), default=None)
        if found is None and final:
            return self._take(len(self._text)), None
        end = found[0] if found else len(self._text) - unfinished(self._text, *markers)
        return self._take(len(self._text[:end].rstrip(blanks))), found[1] if found else None

    def _open(self, final: bool) -> list[Part]:
        if (text := self._text.lstrip()).startswith(THINK):
            self._state, self._text, self._skipped = "thinking", text.removeprefix(THINK), "\n"
        elif final or not THINK.startswith(text):
            self._state = "answer"
        return []

    def _thinking(self, final: bool) -> list[Part]:
        text, marker = self._until((THINK_END, *self._markers[: 0 if final else 1]), "\n", final)
        if marker == THINK_END:
            self._state, self._text, self._skipped = "answer", self._text.partition(marker)[2], "\n"
        elif marker and not _may_end_in_calls(self._text):
            calls = _CALLS_BEGUN.match(self._text)  # no later marker among these could end otherwise
            text += self._take(max(self._text.index(marker) + len(marker), len(calls[0].rstrip()) if calls else 0))
        self._is_in_thought_call = self.is_thinking and bool(_OPEN_CALL.fullmatch(self._text))
        return [Part("reasoning", text)]

    def _calls_in_reasoning(self) -> list[Part]:
        """A model may end its turn with calls and no answer, without having left its reasoning."""
        text = self._text.rstrip().removesuffix(THINK_END)
        if not self._tools or not _WHOLE_CALLS.fullmatch(text):
            return []
        parser, names = (
            ReplyParser(self._dialect, "answer", self._tools),
            {each["function"]["name"] for each in self._tools},
        )
        parts = parser.feed(text) + parser.finish(True)
        if not parts or any(kind == "content" or (kind == "call" and name not in names) for kind, name in parts):
            return []
        self._text = ""
        return parts

    def _answer(self, final: bool) -> list[Part]:
        text, marker = self._until(self._markers, " \n" if self._markers else "", final)
        if marker:
            self._state = parser_for(self._dialect, self._tools, self._take(self._text.index(marker) + len(marker)))
        return [Part("content", text)]

    def _call(self, parser: CallParser) -> list[Part]:
        parts = parser.feed(self._take(len(self._text)))
        if parser.rest is not None:
            self._state, self._text, self._skipped = "answer", parser.rest, " \n" * parser.has_call
        return parts
