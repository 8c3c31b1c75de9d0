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
    """A piece of a reply. The text of a call is its function's name, and the arguments that follow belong to it."""

    kind: Literal["reasoning", "content", "call", "arguments"]
    text: str


def partial_marker_length(text: str, *markers: str) -> int:
    """Returns the length of the longest ending of the text that could grow into one of the markers."""
    longest_marker = max(map(len, markers), default=0)
    for length in range(min(len(text), longest_marker), 0, -1):
        ending = text[-length:]
        if any(marker.startswith(ending) for marker in markers):
            return length
    return 0


class BufferedParser:
    """A parser that holds the text that has arrived and has not yet been given out."""

    def __init__(self) -> None:
        self._text = ""

    def _take(self, length: int) -> str:
        """Removes that many characters from the beginning of the held text, and returns them."""
        taken = self._text[:length]
        self._text = self._text[length:]
        return taken

    def _take_through(self, word: str) -> str:
        """Takes the held text up to the end of the word, which must be in it."""
        return self._take(self._text.index(word) + len(word))


class CallParser(BufferedParser, ABC):
    """Parses the calls that follow one marker. What turns out to be no call comes out as content.

    A subclass is written as a generator, `_run`, which reads as far as it can and yields None when it needs more text.
    """

    def __init__(self, marker: str) -> None:
        super().__init__()
        self.rest: str | None = None  # the text that follows the calls, once they are over
        self.has_call = False
        self._opening = marker  # the text that is content after all, if no call follows it
        self._steps = self._run()

    def feed(self, text: str) -> list[Part]:
        """Adds text, and returns the parts that it settles."""
        self._text += text
        parts = []
        for part in self._steps:
            if part is None:
                break
            parts.append(part)
        return parts

    def finish(self, is_complete: bool) -> list[Part]:
        """Returns the parts that remain when the reply ends. A reply that is not complete was cut off."""
        if self.has_call:
            return []
        return [Part("content", self._opening + self._text)]

    @abstractmethod
    def _run(self) -> Iterator[Part | None]: ...

    def _peek(self, *words: str) -> str | None:
        """Returns the word that comes next after blanks, "" if none of them does, or None if it is too early to say."""
        text = self._text.lstrip()
        for word in words:
            if text.startswith(word):
                return word
        if any(word.startswith(text) for word in words):
            return None
        return ""

    def _next_word(self, *words: str) -> Generator[None, None, str]:
        """Waits until `_peek` can tell which word comes next, and returns its answer."""
        while (word := self._peek(*words)) is None:
            yield None
        return word

    def _begin_call(self, name: str) -> Part:
        self.has_call = True
        return Part("call", name)

    def _leave(self) -> Iterator[Part | None]:
        """Ends the calls: takes their closing marker if one follows, and hands back the rest of the text."""
        if not self.has_call:
            yield Part("content", self._opening)
        elif (yield from self._next_word(CALL_END)):
            self._take_through(CALL_END)
        self.rest = self._text


class _BraceScanner:
    """Follows the nesting of a JSON object whose text is still growing."""

    _TOKEN = re.compile(r'\\.?|["{}<]', re.DOTALL)

    def __init__(self) -> None:
        self.position = 0  # of the first character that has not been scanned
        self.depth = 0
        self._is_in_string = False

    def advance(self, text: str) -> bool:
        """Moves to the next change of depth. Returns False if the text runs out first."""
        while match := self._TOKEN.search(text, self.position):
            token = match[0]
            if token == "\\":  # an escape is read whole, and this one lacks its second character
                self.position = match.start()
                return False
            self.position = match.end()
            if token == '"':
                self._is_in_string = not self._is_in_string
            elif self._is_in_string:
                continue
            elif token == "{":
                self.depth += 1
                return True
            elif token == "}":
                self.depth -= 1
                return True
            elif token == "<":  # a tag ends an object that lacks a brace, and is no part of it
                self.position = match.start()
                self.depth = 0
                return True
        self.position = len(text)
        return False


class _JsonCalls(CallParser):
    """Parses one {"name": ..., "arguments": {...}}, or a list of them."""

    _HEAD = re.compile(r'\s*\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')
    _ARGUMENTS_DEPTH = 2  # inside the call's object and that of its arguments

    def _run(self) -> Iterator[Part | None]:
        separators: tuple[str, ...] = ("[",)  # those that may come next
        while word := (yield from self._next_word("{", *separators)):
            if word == "{":
                length = yield from self._object()
                if length == 0:
                    break
                self._take(length)
                separators = (",", "]")
            else:
                self._opening += self._take_through(word)
                separators = ()
                if word == "]":
                    break
        yield from self._leave()

    def _object(self) -> Generator[Part | None, None, int]:
        """Parses the object that the text begins with, and returns its length, or 0 if it is no call.

        The arguments stream if the name comes before them. Otherwise the call comes out once the object is whole.
        """
        scanner = _BraceScanner()
        has_begun = False
        unsent: int | None = None  # while the arguments stream, where the text that has not been given out starts
        while True:
            if not scanner.advance(self._text):
                if unsent is not None:
                    yield Part("arguments", self._text[unsent : scanner.position])
                    unsent = scanner.position
                yield None
                continue
            end = scanner.position
            if not has_begun and scanner.depth == self._ARGUMENTS_DEPTH:
                head = self._HEAD.fullmatch(self._text, 0, end)
                if head:
                    has_begun = True
                    unsent = end - len("{")
                    yield self._begin_call(head[1])
            if unsent is not None and scanner.depth < self._ARGUMENTS_DEPTH:
                yield Part("arguments", self._text[unsent:end])
                unsent = None
            if scanner.depth == 0:
                break
        if has_begun:
            return end
        is_call = yield from self._whole_call(self._text[:end])
        return end if is_call else 0

    def _whole_call(self, text: str) -> Generator[Part, None, bool]:
        """Yields the call that a whole JSON object spells, and returns whether it spells one."""
        with suppress(ValueError, RecursionError):
            call = json.loads(text)
            name = call.get("name")
            if isinstance(name, str) and name:
                arguments = call.get("arguments", call.get("parameters")) or {}
                yield self._begin_call(name)
                yield Part("arguments", arguments if isinstance(arguments, str) else json.dumps(arguments))
                return True
        return False


class _XmlCall(CallParser):
    """Parses <function=NAME> <parameter=KEY>VALUE</parameter> ... </function>.

    Values are plain text, and take their types from the tool's schema.
    """

    _FUNCTION = "<function="
    _FUNCTION_END = "</function>"
    _PARAMETER = "<parameter="
    _PARAMETER_END = "</parameter>"
    _AFTER_PARAMETER = (_PARAMETER, _FUNCTION_END, CALL_END)

    def __init__(self, marker: str, tools: Tools, padding: str) -> None:
        super().__init__(marker)
        self._schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
        self._padding = padding
        self._is_in_function = False
        self._is_in_value = False

    def finish(self, is_complete: bool) -> list[Part]:
        """Closes a call in which the model ended its turn, since the model has only forgotten the closing tags."""
        if not self._is_in_function:
            return super().finish(is_complete)
        if not is_complete:
            return []
        self._text = self._text.rstrip()
        missing_tags = self._FUNCTION_END
        if self._is_in_value and not self._text.endswith(self._PARAMETER_END):
            missing_tags = self._PARAMETER_END + missing_tags
        return [part for part in self.feed(missing_tags) if part.kind == "arguments"]

    def _run(self) -> Iterator[Part | None]:
        if (yield from self._next_word(self._FUNCTION)):
            name = yield from self._tag_name(self._FUNCTION)
            if name:
                yield from self._function(name)
        yield from self._leave()

    def _tag_name(self, tag: str) -> Generator[None, None, str]:
        """Takes the tag that comes next, and returns its name. A tag with no name is left where it is."""
        while not (match := re.match(rf"\s*{tag}([^>\n]*)([>\n])", self._text)):
            yield None
        name = match[1].strip()
        if not name or match[2] != ">":
            return ""
        self._take(match.end())
        return name

    def _function(self, name: str) -> Iterator[Part | None]:
        """Yields the call, and its parameters as the text of one JSON object."""
        yield self._begin_call(name)
        self._is_in_function = True
        yield Part("arguments", "{")
        separator = ""
        while (tag := (yield from self._next_word(*self._AFTER_PARAMETER))) == self._PARAMETER:
            key = yield from self._tag_name(tag)
            if not key:
                break
            yield Part("arguments", f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
            separator = ", "
            self._is_in_value = True
            yield from self._value(types_of(self._schemas.get(name), key))
            self._is_in_value = False
        self._is_in_function = False
        yield Part("arguments", "}")
        if tag == self._FUNCTION_END:
            self._take_through(tag)

    def _value(self, types: set[str]) -> Iterator[Part | None]:
        """Yields a value as JSON. One that can only be a string streams, and any other waits until it is whole."""
        if types == {"string"}:
            yield Part("arguments", '"')
            for piece in self._value_pieces():
                if piece is None:
                    yield None
                else:
                    yield Part("arguments", json.dumps(piece, ensure_ascii=False)[1:-1])  # without its quotes
            yield Part("arguments", '"')
        else:
            pieces = []
            for piece in self._value_pieces():
                if piece is None:
                    yield None
                else:
                    pieces.append(piece)
            yield Part("arguments", json.dumps(convert("".join(pieces), types), ensure_ascii=False))

    def _value_pieces(self) -> Iterator[str | None]:
        """Takes a value and its closing tag. Yields the value's text in pieces, and None when it needs more.

        A closing tag counts only before another tag of the call, so that a value can spell one.
        """
        while not self._text:
            yield None
        self._text = self._text.removeprefix(self._padding)
        endings = (self._padding + self._PARAMETER_END, self._PARAMETER_END)
        while True:
            tag_start = self._text.find(self._PARAMETER_END)
            if tag_start < 0:
                yield self._take(len(self._text) - partial_marker_length(self._text, *endings))
                yield None
                continue
            piece = self._take(len(self._text[:tag_start].removesuffix(self._padding)))
            ending = self._take_through(self._PARAMETER_END)
            next_tag = self._peek(*self._AFTER_PARAMETER)
            if next_tag is None:  # it is too early to say, so the ending is read again
                self._text = ending + self._text
                yield piece
                yield None
            elif next_tag:
                yield piece
                return
            else:
                yield piece + ending


def parser_for(dialect: Dialect, tools: Tools, marker: str) -> CallParser:
    """Returns a parser for the dialect's calls. `marker` is the text that began them."""
    if dialect.call_form == "xml":
        return _XmlCall(marker, tools, dialect.padding)
    return _JsonCalls(marker)
