"""Parsers for what follows a tool-call marker. Arguments come out as JSON text, while they are being written."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from contextlib import suppress
from typing import Literal, NamedTuple

from braid.text.dialect import CALL_END, Dialect, Tools
from braid.text.xml_values import convert, types_of


class Part(NamedTuple):
    """A call's text is its name, and the arguments after it are its own."""

    kind: Literal["reasoning", "content", "call", "arguments"]
    text: str


def unfinished(text: str, *markers: str) -> int:
    """The length of the longest ending that could grow into a marker."""
    sizes = range(min(len(text), max(map(len, markers), default=0)), 0, -1)
    return next((size for size in sizes if any(marker.startswith(text[-size:]) for marker in markers)), 0)


class Reader:
    _text = ""  # not yet given out

    def _take(self, count: int) -> str:
        taken, self._text = self._text[:count], self._text[count:]
        return taken


class CallParser(Reader, ABC):
    """`_run` reads on as far as it can, and yields None when it needs more. What turns out to be no call is content."""

    def __init__(self, marker: str) -> None:
        self.rest: str | None = None  # what follows the calls, once they are over
        self.has_call = False
        self._marker, self._steps = marker, self._run()

    def feed(self, text: str) -> list[Part]:
        self._text += text
        return list(iter(lambda: next(self._steps, None), None))

    def finish(self, is_complete: bool) -> list[Part]:
        return [] if self.has_call else [Part("content", self._marker + self._text)]

    @abstractmethod
    def _run(self) -> Iterator[Part | None]: ...

    def _peek(self, *words: str) -> str | None:
        """The word that comes next after blanks, "" if it is none of them, or None if it is too early to say."""
        text = self._text.lstrip()
        found = next((word for word in words if text.startswith(word)), "")
        return found if found or not any(word.startswith(text) for word in words) else None

    def _skip(self, word: str) -> str:
        return self._take(self._text.index(word) + len(word))

    def _begin(self, name: str) -> Part:
        self.has_call = True
        return Part("call", name)

    def _leave(self) -> Iterator[Part | None]:
        if not self.has_call:
            yield Part("content", self._marker)
        while self.has_call and (word := self._peek(CALL_END)) != "":
            if word:
                self._skip(word)
                break
            yield None
        self.rest = self._text


class _JsonCalls(CallParser):
    """One {"name": ..., "arguments": {...}}, or a list of them."""

    _HEAD = re.compile(r'\s*\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')
    _TOKEN = re.compile(r'\\.?|["{}<]', re.DOTALL)

    def _run(self) -> Iterator[Part | None]:
        separators: tuple[str, ...] = ("[",)
        while (word := self._peek("{", *separators)) != "":
            if word is None:
                yield None
            elif word == "{":
                length = yield from self._object()
                if not length:
                    break
                self._take(length)
                separators = (",", "]")
            else:
                self._marker += self._skip(word)
                separators = ()
                if word == "]":
                    break
        yield from self._leave()

    def _object(self) -> Generator[Part | None, None, int]:
        """Returns its length, or 0 if it is no call. Arguments stream when the name comes before them."""
        at, depth, is_in_string, given = 0, 0, False, None  # `given`: where the streamed arguments have got to
        is_streaming = False
        while True:
            match = self._TOKEN.search(self._text, at)
            if match is None or match[0] == "\\":  # an escape is read whole
                at = match.start() if match else len(self._text)
                if is_streaming:
                    yield Part("arguments", self._text[given:at])
                    given = at
                yield None
                continue
            at = match.end()
            is_in_string ^= match[0] == '"'
            if is_in_string or match[0] not in "{}<":
                continue
            depth += {"{": 1, "}": -1, "<": -depth}[match[0]]  # a tag ends an object that lacks a brace
            at -= match[0] == "<"
            if given is None and depth == 2 and (head := self._HEAD.fullmatch(self._text, 0, at)):
                given, is_streaming = at - 1, True
                yield self._begin(head[1])
            if is_streaming and depth < 2:
                is_streaming = False
                yield Part("arguments", self._text[given:at])
            if depth == 0:
                return at if given is not None or (yield from self._whole(self._text[:at])) else 0

    def _whole(self, text: str) -> Generator[Part, None, bool]:
        with suppress(ValueError, RecursionError):
            call = json.loads(text)
            if isinstance(name := call.get("name"), str) and name:
                arguments = call.get("arguments", call.get("parameters")) or {}
                yield self._begin(name)
                yield Part("arguments", arguments if isinstance(arguments, str) else json.dumps(arguments))
                return True
        return False


class _XmlCall(CallParser):
    """<function=NAME> <parameter=KEY>VALUE</parameter> ... </function>. Values are text, typed by the tool's schema."""

    _FOLLOWERS = ("<parameter=", "</function>", CALL_END)
    _VALUE_END = "</parameter>"

    def __init__(self, marker: str, tools: Tools, padding: str) -> None:
        super().__init__(marker)
        self._schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
        self._padding, self._is_open, self._is_in_value = padding, False, False

    def finish(self, is_complete: bool) -> list[Part]:
        """A model that ends its turn inside a call has only forgotten the closing tags."""
        if not self._is_open:
            return super().finish(is_complete)
        if not is_complete:
            return []
        self._text = self._text.rstrip()
        in_value = self._is_in_value and not self._text.endswith(self._VALUE_END)
        return [part for part in self.feed(self._VALUE_END * in_value + "</function>") if part.kind == "arguments"]

    def _name(self, tag: str) -> Generator[None, None, str]:
        """Takes a tag that comes next, and returns its name. It takes nothing of one with no name."""
        while not (match := re.match(rf"\s*{tag}([^>\n]*)([>\n])", self._text)):
            yield None
        name = match[1].strip() if match[2] == ">" else ""
        self._take(match.end() if name else 0)
        return name

    def _run(self) -> Iterator[Part | None]:
        while (word := self._peek("<function=")) is None:
            yield None
        if word and (name := (yield from self._name(word))):
            yield self._begin(name)
            self._is_open, separator = True, ""
            yield Part("arguments", "{")
            while True:
                while (word := self._peek(*self._FOLLOWERS)) is None:
                    yield None
                if word != "<parameter=" or not (key := (yield from self._name(word))):
                    break
                yield Part("arguments", f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
                self._is_in_value, separator = True, ", "
                yield from self._value(types_of(self._schemas.get(name), key))
                self._is_in_value = False
            self._is_open = False
            yield Part("arguments", "}")
            if word == "</function>":
                self._skip(word)
        yield from self._leave()

    def _value(self, types: set[str]) -> Iterator[Part | None]:
        """A closing tag counts only before another tag of the call, so that a value can spell one."""
        is_string, pieces = types == {"string"}, []
        yield Part("arguments", '"' * is_string)
        while not self._text:
            yield None
        self._text = self._text.removeprefix(self._padding)
        ends = (self._padding + self._VALUE_END, self._VALUE_END)
        while True:
            at, word = self._text.find(self._VALUE_END), None
            if at < 0:
                piece = self._take(len(self._text) - unfinished(self._text, *ends))
            else:
                piece = self._take(len(self._text[:at].removesuffix(self._padding)))
                closing = self._skip(self._VALUE_END)
                word = self._peek(*self._FOLLOWERS)
                if word is None:
                    self._text = closing + self._text
                elif not word:
                    piece += closing
            if is_string:
                yield Part("arguments", json.dumps(piece, ensure_ascii=False)[1:-1])
            else:
                pieces.append(piece)
            if word:
                yield Part(
                    "arguments", '"' if is_string else json.dumps(convert("".join(pieces), types), ensure_ascii=False)
                )
                return
            if word is None:
                yield None


def parser_for(dialect: Dialect, tools: Tools, marker: str) -> CallParser:
    """`marker` is the text that began the call."""
    return _XmlCall(marker, tools, dialect.padding) if dialect.call_form == "xml" else _JsonCalls(marker)
