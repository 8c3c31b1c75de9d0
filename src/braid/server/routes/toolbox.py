"""The tools of a conversation in which they can be found, added and withdrawn as it goes on."""

import json
from collections.abc import Iterable, Set

from braid.server.errors import ApiError
from braid.server.wire import Json

MAX_TOOL_CHANGES = 2**16
MAX_CHANGE_CHARACTERS = 2**23  # of all the texts that tell the model of changes


class Toolbox:
    """A conversation's functions, by name.

    The prompt's head lists those that are there from the start. Any other is described where it first appears, so that
    the tokens before that place stay in the cache.
    """

    def __init__(self) -> None:
        self._functions: dict[str, Json] = {}
        self._listed: set[str] = set()  # at the prompt's head
        self._described: set[str] = set()  # there or later
        self._callable: set[str] = set()
        self._num_changes = 0
        self._num_told_characters = 0

    def define(self, function: Json) -> None:
        """Makes a function known, but not yet callable."""
        name = function["name"]
        if self._functions.get(name) != function:
            self._described.discard(name)
        self._functions[name] = function

    def list_at_head(self, names: Iterable[str]) -> None:
        """Makes known functions callable from the start."""
        for name in names:
            self._listed.add(name)
            self._described.add(name)
            self._callable.add(name)

    def load(self, name: str) -> str:
        """Makes a function callable, and returns the text that tells the model so."""
        if name not in self._functions:
            return self._told(f"[The tool {name} is not available.]")
        self._callable.add(name)
        if name in self._described:
            return self._told(f"[You can call the tool {name}.]")
        self._described.add(name)
        shown = {key: value for key, value in self._functions[name].items() if key != "strict"}
        return self._told(f"[You can call this tool from now on.]\n{json.dumps(shown, ensure_ascii=False)}")

    def withdraw(self, name: str) -> str:
        """Makes a function uncallable, and returns the text that tells the model so."""
        self._callable.discard(name)
        return self._told(f"[The tool {name} is no longer available.]")

    def forget_descriptions(self) -> None:
        """Goes back to the tools at the prompt's head, since the messages that told of changes have been dropped."""
        self._count_changes(len(self._listed))
        self._described = set(self._listed)
        self._callable = set(self._listed)

    def callable_names(self) -> Set[str]:
        return frozenset(self._callable)

    def chat_fields(self, chosen: Set[str] | None = None) -> Json:
        """Returns the fields of `Chat` for these tools. `chosen` are those to which the request limits the reply."""
        if chosen is not None:  # a deferred tool that is chosen before any search has to be described somewhere
            self.list_at_head((self._functions.keys() & chosen) - self._described)
        # A template explains how to write a call only if it has a tool to list.
        listed = self._listed or self._callable
        allowed = chosen
        if chosen is None and not listed <= self._callable:
            allowed = self._callable
        return {
            "tools": self._tools(listed),
            "deferred_tools": self._tools(self._callable - listed),
            "allowed_tool_names": allowed,
        }

    def _tools(self, names: Set[str]) -> list[Json]:
        functions = (function for name, function in self._functions.items() if name in names)
        return [{"type": "function", "function": function} for function in functions]

    def _told(self, text: str) -> str:
        """Counts a change and returns its text, which may be far longer than the reference that asked for it."""
        self._count_changes(1)
        self._num_told_characters += len(text)
        if self._num_told_characters > MAX_CHANGE_CHARACTERS:
            message = f"the conversation's changes of tools take more than {MAX_CHANGE_CHARACTERS:,} characters to tell"
            raise ApiError(400, message)
        return text

    def _count_changes(self, count: int) -> None:
        self._num_changes += count
        if self._num_changes > MAX_TOOL_CHANGES:
            raise ApiError(400, f"the conversation adds or withdraws a tool more than {MAX_TOOL_CHANGES:,} times")


def object_schema(required: Json, **optional: Json) -> Json:
    """Returns the schema of an object that has these properties and no others."""
    return {
        "type": "object",
        "properties": required | optional,
        "required": list(required),
        "additionalProperties": False,
    }
