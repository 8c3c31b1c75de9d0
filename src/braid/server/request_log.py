"""One line in the log for each request. It never has a prompt, and nothing in it can move a terminal's cursor."""

import logging
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import islice
from typing import NamedTuple

logger = logging.getLogger("braid")

_MAX_NAME_CHARACTERS = 100
_MAX_REASON_CHARACTERS = 300
_MAX_NAMES_IN_A_LINE = 20
_MAX_UNKNOWN_FIELDS = 1000  # that are remembered, and so logged

# From an opening quotation mark to the last one, or to the end. An apostrophe opens nothing.
_QUOTATION = re.compile(r"""(?<!\w)['"`](?:.*['"`]|.*)""", re.DOTALL)
# A message's own words: a field's path, if it begins with one, and then all up to a colon.
_OWN_WORDS = re.compile(r"(?:[\w.\[\]]+: )?.*?(?=:\s|$)", re.DOTALL)


class Counts(NamedTuple):
    """The tokens of a reply so far, and their speeds in tokens a second. A speed that is not known is None."""

    num_prompt_tokens: int
    num_cached_tokens: int
    num_output_tokens: int
    prompt_speed: float | None = None
    output_speed: float | None = None


def excerpt(text: str, max_characters: int = _MAX_NAME_CHARACTERS) -> str:
    """Returns the start of a client's text, with line breaks, escape codes and the like spelled out."""
    start = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text[:max_characters])
    return start + "..." if len(text) > max_characters else start


def without_quotations(message: str) -> str:
    """Returns an error's message without what may be a client's text.

    Messages put such text in quotation marks. What a template or a library has said comes after a colon.
    """
    own_words = _OWN_WORDS.match(_QUOTATION.sub("'...'", message))
    assert own_words is not None
    return excerpt(own_words[0], _MAX_REASON_CHARACTERS)


class _UnknownFields:
    """The names of the unknown fields that have been logged."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        self._lock = threading.Lock()

    def is_new(self, name: str) -> bool:
        """Returns whether a name should be logged, and remembers it."""
        with self._lock:
            if name in self._names or len(self._names) == _MAX_UNKNOWN_FIELDS:
                return False
            self._names.add(name)
            if len(self._names) == _MAX_UNKNOWN_FIELDS:
                logger.warning("%d unknown fields have been logged; further ones will not be", _MAX_UNKNOWN_FIELDS)
            return True


_unknown_fields = _UnknownFields()


class Entry:
    """What the log will say of one request. Routes add to it through `current_entry`."""

    def __init__(self) -> None:
        self.read_counts: Callable[[], Counts] | None = None  # called when the request has ended, however it has
        self._began = time.monotonic()
        self._ending = ""
        self._ignored: dict[str, None] = {}  # an ordered set
        self._unknown: list[str] = []

    def note_ignored(self, *names: str) -> None:
        """Notes fields, tools or kinds of content that are known and have no effect. Never pass a prompt's text."""
        for name in names:
            if len(self._ignored) <= _MAX_NAMES_IN_A_LINE:
                self._ignored[excerpt(name)] = None

    def note_unknown(self, names: Iterable[str]) -> None:
        """Notes fields that nobody knows. Each is in the line of the first request that has it, and in no other."""
        new_names = filter(_unknown_fields.is_new, map(excerpt, islice(names, _MAX_UNKNOWN_FIELDS)))
        self._unknown += islice(new_names, _MAX_NAMES_IN_A_LINE - len(self._unknown))

    def note_ending(self, reason: str) -> None:
        """Notes why the request was refused or cut short, in words that are fit for the log. The first reason holds."""
        self._ending = self._ending or reason

    def line(self, route: str, status: int | None, request_id: str) -> str:
        """Returns the line for the log. A request whose client left before the response has no status."""
        seconds = time.monotonic() - self._began
        parts = [f"{excerpt(route)} {status or '-'} in {seconds:.2f} s"]
        if self.read_counts:
            parts.append(_describe(self.read_counts()))
        if self._ending:
            parts.append(self._ending)
        if self._ignored:
            names = list(self._ignored)
            more = " and more" if len(names) > _MAX_NAMES_IN_A_LINE else ""
            parts.append(f"ignored: {', '.join(names[:_MAX_NAMES_IN_A_LINE])}{more}")
        if self._unknown:
            parts.append(f"unknown fields, ignored from now on: {', '.join(self._unknown)}")
        parts.append(f"id {excerpt(request_id)}")
        return "; ".join(parts)


def _describe(counts: Counts) -> str:
    prompt = f"{counts.num_prompt_tokens} prompt tokens ({counts.num_cached_tokens} cached)"
    return f"{prompt}{_at(counts.prompt_speed)}, {counts.num_output_tokens} new tokens{_at(counts.output_speed)}"


def _at(speed: float | None) -> str:
    return "" if speed is None else f" at {speed:.1f} tokens/s"


_current: ContextVar[Entry] = ContextVar("entry")


def current_entry() -> Entry:
    """Returns the entry of the request that this task serves. Outside a request it is one that nobody reads."""
    return _current.get(None) or Entry()


@contextmanager
def new_entry() -> Iterator[Entry]:
    """Makes a new entry the current one, for this task and for those that it starts."""
    entry = Entry()
    token = _current.set(entry)
    try:
        yield entry
    finally:
        _current.reset(token)
        entry.read_counts = None  # a connection's timers keep a copy of the context, and would keep the reply
