"""Parsers for what follows a tool-call marker. Arguments come out as JSON text.

A call is held back until it is whole, so that one that is beyond repair can come out as content instead. Only once its
arguments are long does it stream. If it then proves broken, it is left without its closing brace.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Set
from functools import cache
from typing import Literal, NamedTuple

import regex

from braid.text import json_repair
from braid.text.dialect import CALL_END, FUNCTION, PYTHON_TAG, Dialect, Tools, strict_names
from braid.text.json_repair import JsonReader, Steps, escape
from braid.text.source import END, Pattern, SlipError, Source
from braid.text.xml_values import Parameters

_MAX_HELD_CHARACTERS = 100  # of a call's arguments
_INDENTED_LINE = escape("\n ")  # shows early that a value is code, and likely to be long
_AROUND_NAME = " \t\r\"'"  # in an XML tag

_OBJECT = regex.compile(r"\s*\{")


class Part(NamedTuple):
    """A piece of a reply. The text of a call is its function's name, and the arguments that follow belong to it."""

    kind: Literal["reasoning", "content", "call", "arguments"]
    text: str


class CallParser(ABC):
    """Parses the calls that follow one marker. What turns out to be no call comes out as content.

    A subclass is written as a generator, `_calls`, which reads as far as it can and yields when it needs more text.
    """

    def __init__(self, marker: str, tools: Tools) -> None:
        self.rest: str | None = None  # the text that follows the calls, once they are over
        self.ends_in_call = False  # whether all that has come out, since a call did, belongs to calls
        self._source = Source(marker, len(marker))
        self._json = JsonReader(self._source)
        self._schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
        self._is_turn_over = False  # the text has ended because the model ended it
        self._num_settled = 0  # characters of the source that whole calls account for
        self._parts: list[Part] = []  # that have yet to be given out
        self._held_name: str | None = None  # of the call that is held back
        self._held_arguments = ""
        self._steps = self._run()

    def feed(self, text: str) -> list[Part]:
        """Adds text, and returns the parts that it settles."""
        self._source.text += text
        next(self._steps, None)
        return self._take_parts()

    def end(self, is_turn_over: bool) -> list[Part]:
        """Returns the parts that remain when the reply has stopped, at the end of the turn or at a stop string."""
        self._is_turn_over = is_turn_over
        return self.feed(END)

    def cut_off(self) -> list[Part]:
        """Returns the parts that remain when the reply has no room left. A call that has begun stays unfinished."""
        if self._held_name is not None:
            self._release()
        elif not self.ends_in_call:
            self._give_as_content(len(self._source.text))
        return self._take_parts()

    @abstractmethod
    def _calls(self) -> Steps:
        """Reads the calls, and what closes them. Raises `SlipError` at text that is no call."""

    def _run(self) -> Steps:
        source = self._source
        try:
            yield from self._calls()
        except SlipError:
            self._held_name = None
            self.ends_in_call = False
            self._give_as_content(source.position)
        self.rest = source.text[source.position :].removesuffix(END)

    def _take_parts(self) -> list[Part]:
        parts = self._parts
        self._parts = []
        return parts

    def _give_as_content(self, end: int) -> None:
        text = self._source.text[self._num_settled : end]
        self._parts.append(Part("content", text.replace(PYTHON_TAG, "", 1)))

    def _begin_call(self, name: str) -> None:
        self._held_name = name
        self._held_arguments = "{"

    def _write(self, arguments: str) -> None:
        """Adds to what stands between the braces of the call's arguments."""
        if self._held_name is None:
            self._parts.append(Part("arguments", arguments))
            return
        self._held_arguments += arguments
        if len(self._held_arguments) > _MAX_HELD_CHARACTERS or _INDENTED_LINE in self._held_arguments:
            self._release()

    def _release(self) -> None:
        """Gives out the call that is held back, if one is."""
        if self._held_name is not None:
            self._parts += [Part("call", self._held_name), Part("arguments", self._held_arguments)]
            self._held_name = None
            self.ends_in_call = True

    def _end_call(self) -> None:
        self._release()
        self._write("}")
        self._num_settled = self._source.position


class _JsonCalls(CallParser):
    """Parses {"name": ..., "arguments": {...}}, or several of them, in a list or not."""

    _ARGUMENTS_KEYS = ("arguments", "parameters")
    _LIST = regex.compile(r"\s*\[")
    _NEXT_OBJECT = regex.compile(r"\s*+[,;]?\s*+(\{)")
    _LIST_END = regex.compile(r"\s*+,?\s*+\]")
    _UNCLOSED_END = regex.compile(rf"\s*[\]{END}]")  # what follows a call that lacks its last brace
    _STRAY_MEMBER = regex.compile(r"""[\s}]*+,\s*+["']""")  # what follows a call that a brace too many has ended early
    _CLOSING = regex.compile(rf"[\s}}]*{CALL_END}")

    def __init__(self, marker: str, tools: Tools, dialect: Dialect) -> None:
        super().__init__(marker, tools)
        self._is_announced = marker.strip() not in ("", PYTHON_TAG)  # the marker says that a call follows
        self._strict_names = strict_names(tools)
        self._dialect = dialect

    def _calls(self) -> Steps:
        source = self._source
        is_list = yield from source.take(self._LIST)
        yield from source.expect(_OBJECT)
        yield from self._object(is_marked=self._is_announced)
        while (yield from source.take(self._NEXT_OBJECT)):
            yield from self._object(is_marked=self._is_announced and is_list is not None)
        if is_list:
            yield from source.take(self._LIST_END)
        yield from source.take(self._CLOSING)

    def _object(self, is_marked: bool) -> Steps:
        """Reads a call from after its opening brace. Its arguments can stream if its name comes before them."""
        source = self._source
        start = source.position - len("{")
        members: dict[str, str] = {}  # as JSON, but for arguments that have been written already
        name: str | None = None  # once the call has begun
        while (key := (yield from self._json.key())) is not None:
            if key in members or (name and key in self._ARGUMENTS_KEYS):
                raise SlipError
            if key in self._ARGUMENTS_KEYS and "name" in members and (yield from source.take(_OBJECT)):
                name = self._checked_name(members, start, is_marked)
                self._begin_call(name)
                yield from self._json.members(self._write)
            else:
                members[key] = yield from self._json.whole_value()
            if name and (yield from source.peek(self._UNCLOSED_END)):
                break
        if (yield from source.peek(self._STRAY_MEMBER)):
            raise SlipError
        if name is None:
            name = self._checked_name(members, start, is_marked)
            arguments = self._late_arguments(members)
            self._begin_call(name)
            self._write(arguments[1:-1])
        elif (members.keys() - {"name", "type", "id"}) & Parameters(self._schemas.get(name)).names:
            raise SlipError  # a brace in the wrong place has left arguments outside
        self._end_call()

    def _checked_name(self, members: dict[str, str], start: int, is_marked: bool) -> str:
        """Returns the name of the function that the object at `start` calls."""
        name = json.loads(members.get("name", "null"))
        if not isinstance(name, str) or not name:
            raise SlipError
        if not self._is_announced and name not in self._schemas:
            raise SlipError
        # Without a marker before it, only this head has made the constraint hold the call to its schema.
        needs_head = not is_marked and name in self._strict_names
        if needs_head and not regex.match(self._dialect.json_head({name}), self._source.text, pos=start):
            raise SlipError
        return name

    def _late_arguments(self, members: dict[str, str]) -> str:
        """Returns arguments that came before the name, as a string, or not at all, as a JSON object."""
        given = [members[key] for key in self._ARGUMENTS_KEYS if key in members]
        if not given and (not self._is_announced or members.keys() - {"name", "type", "id"}):
            raise SlipError
        text = given[0] if given else "{}"
        if text.startswith('"'):
            text = json.loads(text).strip() or "{}"
        if text in ("null", "[]"):
            return "{}"
        text = json_repair.repair(text)
        if not text.startswith("{"):
            raise SlipError
        return text


class _XmlCall(CallParser):
    """Parses <function=NAME> <parameter=KEY>VALUE</parameter> ... </function>.

    Values are plain text, and take their types from the tool's schema.
    """

    _FUNCTION = regex.compile(rf"\s*{FUNCTION}")
    _NAME = regex.compile(r"([^<>\n]++)>")
    _PARAMETER = regex.compile(r"\s*<parameter=")
    _FUNCTION_END = regex.compile(r"\s*</function>")
    _UNCLOSED_END = regex.compile(rf"\s*(?:</?tool_call>|{FUNCTION})")  # what follows a function that lacks its end
    _TEXT_END = regex.compile(rf"\s*{END}")
    _CLOSING = regex.compile(rf"\s*{CALL_END}")
    _PLAIN_RUN = regex.compile(rf"[^<\n{END}]+")

    def __init__(self, marker: str, tools: Tools, padding: str) -> None:
        super().__init__(marker, tools)
        self._is_bare = marker.endswith(FUNCTION)
        self._padding = padding

    def _calls(self) -> Steps:
        source = self._source
        if not self._is_bare:
            yield from source.expect(self._FUNCTION)
        spelling = (yield from source.expect(self._NAME))[1]
        name = spelling.strip(_AROUND_NAME)
        if not name or (self._is_bare and spelling not in self._schemas):
            raise SlipError
        self._begin_call(name)
        if (yield from source.take(_OBJECT)):
            yield from self._json.members(self._write)
        else:
            yield from self._parameters(Parameters(self._schemas.get(name)))
        yield from self._function_end()
        self._end_call()
        yield from source.take(self._CLOSING)

    def _function_end(self) -> Steps:
        """Takes the function's closing tag, or makes sure that the model has only forgotten it."""
        source = self._source
        if (yield from source.take(self._FUNCTION_END)) or (yield from source.peek(self._UNCLOSED_END)):
            return
        if not self._is_turn_over or not (yield from source.peek(self._TEXT_END)):
            raise SlipError

    def _parameters(self, parameters: Parameters) -> Steps:
        """Writes the parameters as members. A value that can only be text streams, and any other waits until whole."""
        source = self._source
        unseen = set(parameters.names) or None
        separator = ""
        while (yield from source.take(self._PARAMETER)):
            key = (yield from source.expect(self._NAME))[1].strip(_AROUND_NAME)
            if unseen is not None:
                unseen.discard(key)
            head = f'{separator}"{escape(key)}": '
            if parameters.is_text(key):
                self._write(f'{head}"')
                yield from self._value(key, lambda text: self._write(escape(text)), unseen)
                self._write('"')
            else:
                pieces: list[str] = []
                yield from self._value(key, pieces.append, unseen)
                value = parameters.as_json(key, "".join(pieces))
                if value is None:
                    continue
                self._write(head + value)
            separator = ", "

    def _value(self, key: str, write: json_repair.Write, unseen: Set[str] | None) -> Steps:
        """Takes a value and its closing tag, and writes the value's text.

        `unseen` are the keys that may follow, or None if the tool declares none, so that any may.
        """
        source = self._source
        ending = _value_ending(self._padding)
        yield from source.take(regex.compile(self._padding))
        start = source.position
        while True:
            if run := (yield from source.take_run(self._PLAIN_RUN)):
                write(run)
                continue
            match = yield from source.peek(ending)
            if match and (match["key"] is None or unseen is None or match["key"].strip(_AROUND_NAME) in unseen):
                if not match["closed"] and _has_missed_ending(key, source.text[start : source.position]):
                    raise SlipError
                source.position = match.start("next")
                return
            write(source.take_character())


def _has_missed_ending(key: str, value: str) -> bool:
    """Returns whether an XML value without its closing tag has another tag in it, which may have been meant as that."""
    has_tag_of_key = f"</{key}>" in value and f"<{key}" not in value
    return has_tag_of_key or any(tag in value for tag in ("</parameter", "</function>", CALL_END))


@cache
def _value_ending(padding: str) -> Pattern:
    """Returns the pattern that ends an XML value, and whose group "next" is what follows the value.

    A closing tag counts only before another tag of the call, so that a value can spell one. Where the model forgot it,
    the value ends with the call or at the next parameter. `grammar.py` keeps all of these out of a constrained value.
    """
    line_start = rf"{padding}[ \t]*+" if padding else r"\n?"
    next_tag = rf"<parameter=|</function>|</?tool_call>|{FUNCTION}|{END}"
    closed = rf"(?:{padding})?(?P<closed></parameter>)(?P<next>\s*(?:{next_tag}))"
    call_end = rf"</function>\s*(?:</?tool_call>|{FUNCTION}|{END})|{CALL_END}\s*(?:<tool_call>|{END})|{END}"
    next_parameter = r"<parameter=(?P<key>[^<>\n]++)>"
    return regex.compile(rf"{closed}|\n?(?P<next>{call_end})|{line_start}(?P<next>{next_parameter})")


def parser_for(dialect: Dialect, tools: Tools, marker: str) -> CallParser:
    """Returns a parser for the dialect's calls. `marker` is the text that began them."""
    if dialect.call_form == "xml":
        return _XmlCall(marker, tools, dialect.padding)
    return _JsonCalls(marker, tools, dialect)
