"""The tools of the Responses protocol as functions, which is all that a chat template knows."""

import json
from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal, NamedTuple, cast, get_args

from pydantic import Field

from braid.server.errors import ApiError
from braid.server.fields import Screened, note_ignored
from braid.server.routes.parts import custom_function
from braid.server.routes.toolbox import Toolbox, object_schema
from braid.server.routes.unions import ByType, Other
from braid.server.wire import Body, Items, Json

MAX_NAME_CHARACTERS = 1024
MAX_ALL_NAMES_CHARACTERS = 2**20  # a namespace's name is repeated in that of each of its tools
MAX_REFERENCED_TOOLS = 2**17  # by all of a request's references, each of which may stand for many

Name = Annotated[str, Field(max_length=MAX_NAME_CHARACTERS)]
# The types of tool that run on the client. Each has its own type of item for a call.
Kind = Literal["function", "custom", "tool_search", "local_shell", "shell", "apply_patch"]

_HOSTED = ("clock", "code_interpreter", "file_search", "image_generation", "mcp", "programmatic_tool_calling")
_TEXT = {"type": "string"}
_TEXTS = {"type": "array", "items": _TEXT}
_INTEGER = {"type": "integer"}
# The description and the schema of each built-in tool, which only OpenAI's models know by heart.
_BUILT_IN: dict[str, tuple[str, Json]] = {
    "local_shell": (
        "Runs a program on the user's machine. The command is a list of the program and its arguments.",
        object_schema({"command": _TEXTS}, working_directory=_TEXT, timeout_ms=_INTEGER),
    ),
    "shell": (
        "Runs shell commands on the user's machine, one after another.",
        object_schema({"commands": _TEXTS}, timeout_ms=_INTEGER, max_output_length=_INTEGER),
    ),
    "apply_patch": (
        "Creates, updates or deletes one file. To create one, the diff is its lines, each after a +. To update one, "
        "the diff has hunks that open with a line @@, and whose lines begin with a space to stay, - to go or + to be "
        "added. To delete one, the diff is empty.",
        object_schema(
            {"type": _TEXT | {"enum": ["create_file", "update_file", "delete_file"]}, "path": _TEXT, "diff": _TEXT}
        ),
    ),
}


class Address(NamedTuple):
    """How the client knows a tool. A built-in one is named after its kind."""

    kind: Kind
    name: str
    namespace: str = ""


class _Tool(Screened):
    place: ClassVar = "tools[]."
    harmless: ClassVar = frozenset({"allowed_callers", "async"})  # every call is direct, and ends the reply


class FunctionTool(_Tool):
    type: Literal["function"]
    name: Annotated[Name, Field(min_length=1)]
    description: str | None = None
    parameters: Json | None = None
    output_schema: Json | None = None
    strict: bool = False
    defer_loading: bool = False

    def function(self) -> Json:
        function = self.model_dump(include={"name", "description", "parameters"}, exclude_none=True)
        if self.output_schema:
            result = f"Its result fits this schema: {json.dumps(self.output_schema, ensure_ascii=False)}"
            function["description"] = f"{self.description or ''}\n\n{result}".lstrip()
        if self.strict:
            function["strict"] = True
        return function


class InputFormat(Body):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class CustomTool(_Tool):
    type: Literal["custom"]
    name: Annotated[Name, Field(min_length=1)]
    description: str | None = None
    format: InputFormat | None = None
    defer_loading: bool = False

    def function(self) -> Json:
        if self.format is None or self.format.type == "text":
            return custom_function(self.name, self.description)
        rules = self.format
        if rules.syntax == "lark":
            note_ignored("tools[].format (a Lark grammar is shown to the model, but not enforced)")
        return custom_function(self.name, self.description, syntax=rules.syntax, definition=rules.definition)


class Namespace(_Tool):
    type: Literal["namespace"]
    name: Annotated[Name, Field(min_length=1)]
    description: str = ""
    tools: Items[Annotated[CustomTool | FunctionTool, ByType()]]


class ToolSearch(_Tool):
    type: Literal["tool_search"]
    execution: Literal["server", "client"] = "server"
    description: str = "Searches for further tools."
    parameters: Json = Field(object_schema({"query": _TEXT}))

    def function(self) -> Json:
        return {"name": self.type, "description": self.description, "parameters": self.parameters}


class Environment(Body):
    type: str = "local"
    skills: Items[Json] = Field(default=[])


class BuiltInTool(_Tool):
    """A tool that the client runs and OpenAI defines. Only a shell has an environment, which may be OpenAI's."""

    type: Literal["local_shell", "shell", "apply_patch"]
    environment: Environment = Environment()

    def function(self) -> Json:
        """Returns the tool as a strict function, since a client reads its calls as typed items."""
        description, parameters = _BUILT_IN[self.type]
        if self.environment.skills:
            skills = json.dumps(self.environment.skills, ensure_ascii=False)
            description += f" These skills each have a SKILL.md under their path: {skills}"
        return {"name": self.type, "description": description, "parameters": parameters, "strict": True}


Tool = Annotated[FunctionTool | CustomTool | Namespace | ToolSearch | BuiltInTool | Other, ByType()]


class Reference(Body):
    """A tool, or a namespace of them, as `tool_choice` and updates name it."""

    type: Name
    name: Name = ""
    namespace: Name = ""


def is_skipped(tool: Tool) -> bool:
    """Returns whether a tool would run on OpenAI's servers."""
    if isinstance(tool, ToolSearch):
        return tool.execution == "server"
    if isinstance(tool, BuiltInTool):
        return tool.environment.type != "local"
    if isinstance(tool, Other):
        return tool.type in _HOSTED or tool.type.startswith("web_search") or tool.fields().get("execution") == "server"
    return False


class Catalogue:
    """Gives each of a conversation's tools one name for the model, and finds the tool again by that name."""

    def __init__(self) -> None:
        self.toolbox = Toolbox()
        self._names: dict[Address, str] = {}
        self._addresses: dict[str, Address] = {}
        self._members: dict[str, list[str]] = {}  # the names in each namespace
        self._by_short_name: dict[str, list[str]] = {}  # the same names, by the names that they have in there
        self._num_name_characters = 0
        self._num_referenced = 0

    def declare(self, tools: list[Tool]) -> None:
        """Adds tools that are there from the start. Deferred ones wait for a search, if the client can run one."""
        can_search = any(isinstance(tool, ToolSearch) and not is_skipped(tool) for tool in tools)
        for tool in tools:
            names = [name for name, is_deferred in self._define(tool) if not (is_deferred and can_search)]
            self.toolbox.list_at_head(names)

    def define(self, tool: Tool) -> list[str]:
        """Makes a tool known but not yet callable, and returns the names of its functions."""
        return [name for name, _ in self._define(tool)]

    def name_of(self, address: Address) -> str:
        """Returns the model's name for a tool, which in a history may be one that is no longer offered."""
        if address in self._names:
            return self._names[address]
        if not address.namespace:
            return address.name
        return f"{address.namespace.removesuffix('__')}__{address.name}"

    def names_of(self, reference: Reference) -> list[str]:
        """Returns the names of the known functions that a reference stands for."""
        names = self._look_up(reference)
        self._num_referenced += len(names)
        if self._num_referenced > MAX_REFERENCED_TOOLS:
            raise ApiError(400, f"the request's references stand for more than {MAX_REFERENCED_TOOLS:,} tools together")
        return names

    def _look_up(self, reference: Reference) -> list[str]:
        if reference.type == "namespace":
            return self._members.get(reference.name, [])
        if reference.type not in get_args(Kind):
            return []
        address = Address(cast(Kind, reference.type), reference.name or reference.type, reference.namespace)
        if address in self._names:
            return [self._names[address]]
        if reference.namespace:
            return []
        return self._by_short_name.get(address.name, [])

    def address_of(self, name: str) -> Address:
        """Returns the tool that the model has called. It may leave the namespace out, or join it with a dot."""
        if name in self._addresses:
            return self._addresses[name]
        namespace, _, short_name = name.rpartition(".")
        candidates = [self._addresses[full_name] for full_name in self._by_short_name.get(short_name, [])]
        matches = [address for address in candidates if namespace in ("", address.namespace)]
        return matches[0] if len(matches) == 1 else Address("function", name)

    def _define(self, tool: Tool) -> Iterator[tuple[str, bool]]:
        """Defines a tool's functions, and yields the name of each and whether it is deferred."""
        if is_skipped(tool):
            note_ignored(f"tools[].{tool.type}")
        elif isinstance(tool, Other):
            message = f"tools: the type {tool.type} is not supported; give the tool as a function"
            raise ApiError(400, message, "tools")
        elif isinstance(tool, Namespace):
            for member in {(member.type, member.name): member for member in tool.tools}.values():  # each once
                name = self._register(Address(member.type, member.name, tool.name))
                function = member.function() | {"name": name}
                if tool.description and name == self._members[tool.name][0]:  # said once, since it may be long
                    about = f"About the tools of {tool.name}: {tool.description}"
                    function["description"] = f"{function.get('description') or ''}\n\n{about}".lstrip()
                self.toolbox.define(function)
                yield name, member.defer_loading
        else:
            function = tool.function()
            name = self._register(Address(tool.type, function["name"]))
            self.toolbox.define(function | {"name": name})
            yield name, isinstance(tool, FunctionTool | CustomTool) and tool.defer_loading

    def _register(self, address: Address) -> str:
        """Returns a tool's name, which gets a number if another tool has it."""
        if address in self._names:
            return self._names[address]
        name = self.name_of(address)
        while name in self._addresses:
            name += f"_{len(self._addresses)}"
        self._num_name_characters += len(name)
        if self._num_name_characters > MAX_ALL_NAMES_CHARACTERS:
            message = f"tools: their names have more than {MAX_ALL_NAMES_CHARACTERS:,} characters together"
            raise ApiError(400, message, "tools")
        self._names[address] = name
        self._addresses[name] = address
        if address.namespace:
            self._members.setdefault(address.namespace, []).append(name)
            self._by_short_name.setdefault(address.name, []).append(name)
        return name
