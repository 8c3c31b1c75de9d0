"""The messages and tools of OpenAI's chat protocol, and the conversation that they make."""

from collections.abc import Set
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from braid.server.errors import ApiError
from braid.server.fields import Screened, note_ignored
from braid.server.routes.openai_body import Limit
from braid.server.routes.parts import (
    CUSTOM_PARAMETER,
    custom_function,
    left_out,
    refuse_media,
    text_of_file,
)
from braid.server.service import Chat
from braid.server.wire import Body, Items, Json

_CACHE_HINTS = {"cache_control", "prompt_cache_breakpoint"}
_TEXT_TYPES = ("text", "input_text", "output_text")
_THOUGHT_TYPES = ("thinking", "reasoning")
_MEDIA_KINDS = ("image", "audio", "video", "file")  # one of which is in the name of each type of media
VERBOSITY_RULES = {"low": "Keep your answers brief.", "high": "Give thorough, detailed answers."}

_Name = Annotated[str, Field(min_length=1)]


class File(Body):
    file_data: str | None = None
    file_id: str | None = None  # of an upload, which this server cannot have
    filename: str | None = None


class ContentPart(Screened):
    """A part of a message, of any type. Those that a model cannot read must still pass, in a history."""

    place: ClassVar[str] = "messages[].content[]."
    harmless: ClassVar[Set[str]] = {
        *_CACHE_HINTS,
        *("image_url", "input_audio", "audio_url", "video_url"),  # the type of a part decides what becomes of it
        *("annotations", "signature", "uuid"),
    }

    type: str
    text: str | None = None
    refusal: str | None = None
    thinking: Any = None
    file: File = File()

    @model_validator(mode="after")
    def _require_text(self) -> Self:
        if self.type in _TEXT_TYPES and self.text is None:
            raise ValueError(f"a part of the type {self.type} needs text")
        return self

    @property
    def kind(self) -> str:
        """What a note or an error calls a part that cannot be read."""
        return next((kind for kind in _MEDIA_KINDS if kind in self.type), "attachment")

    def readable_text(self) -> str | None:
        """Returns the part as text, or None if it has none."""
        if self.type == "refusal":
            return self.refusal or ""
        if self.type == "file" and self.file.file_data is not None:
            text = text_of_file(self.file.file_data)
            return None if text is None else f"{self.file.filename or 'File'}:\n{text}\n"
        return self.text

    def thought(self) -> str:
        return self.thinking if isinstance(self.thinking, str) else self.text or ""


class CalledFunction(Body):
    name: str
    arguments: str | Json = ""


class CalledCustom(Body):
    name: str
    input: str = ""


class _FunctionOrCustom(Screened):
    """An object that has its details under the key that its type names."""

    type: Literal["function", "custom"] = "function"

    @model_validator(mode="after")
    def _require_details(self) -> Self:
        if getattr(self, self.type) is None:
            raise ValueError(f"the field {self.type} is required")
        return self


class ToolCall(_FunctionOrCustom):
    place: ClassVar[str] = "messages[].tool_calls[]."
    harmless: ClassVar[Set[str]] = {"index"}

    id: str | None = None
    function: CalledFunction | None = None
    custom: CalledCustom | None = None

    def as_function_call(self) -> Json:
        call = self.model_dump(include={"id", "function"}, exclude_none=True)
        if self.type == "custom" and self.custom is not None:
            call["function"] = {"name": self.custom.name, "arguments": {CUSTOM_PARAMETER: self.custom.input}}
        function = call.pop("function")
        return call | {"type": "function", "function": function}


class Function(Screened):
    place: ClassVar[str] = "tools[].function."
    harmless: ClassVar[Set[str]] = {"defer_loading"}  # chat has no way to load a tool later, so each is listed

    name: _Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class CustomGrammar(Body):
    syntax: Literal["lark", "regex"]
    definition: str


class CustomFormat(Body):
    type: Literal["text", "grammar"] = "text"
    grammar: CustomGrammar | None = None


class Custom(Body):
    name: _Name
    description: str | None = None
    format: CustomFormat = CustomFormat()


class Tool(_FunctionOrCustom):
    place: ClassVar[str] = "tools[]."
    harmless: ClassVar[Set[str]] = {*_CACHE_HINTS, "defer_loading"}

    function: Function | None = None
    custom: Custom | None = None

    @property
    def name(self) -> str:
        return str(getattr(self, self.type).name)

    def as_function(self) -> Json:
        """Returns the tool as templates take it, which know only functions."""
        if self.type == "custom" and self.custom is not None:
            grammar = self.custom.format.grammar
            rules = grammar.model_dump() if grammar else {}
            return {"type": "function", "function": custom_function(self.name, self.custom.description, **rules)}
        return self.model_dump(include={"type", "function"}, exclude_none=True)


class Message(Screened):
    place: ClassVar[str] = "messages[]."
    harmless: ClassVar[Set[str]] = {*_CACHE_HINTS, "annotations", "parsed", "id"}

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Items[ContentPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    audio: Json | None = None  # refers to a spoken reply
    tool_calls: Items[ToolCall] | None = None
    function_call: CalledFunction | None = None
    tool_call_id: str | None = None
    tools: Items[Tool] = Field([])  # that join the request's own

    @property
    def is_result(self) -> bool:
        return self.role in ("tool", "function")

    def plain(self, legacy_id: str) -> Json:
        """Returns the message with only text and calls of functions. `legacy_id` is for a call that has no id."""
        kept = {"role", "name", "reasoning_content", "reasoning", "tool_call_id"}
        message = self.model_dump(include=kept, exclude_none=True) | {"content": self._text()}
        parts = self.content if isinstance(self.content, list) else []
        if thoughts := [part.thought() for part in parts if part.type in _THOUGHT_TYPES]:
            message.setdefault("reasoning_content", "\n".join(thoughts))
        if self.tool_calls:
            message["tool_calls"] = [call.as_function_call() for call in self.tool_calls]
        elif self.function_call is not None:
            message["tool_calls"] = [{"id": legacy_id, "type": "function", "function": self.function_call.model_dump()}]
        if self.role == "function":
            message |= {"role": "tool", "tool_call_id": legacy_id}
        return message

    def check_readable(self, name: str) -> None:
        """Refuses the message if the model cannot read all of it. `name` is what the error calls it."""
        if not isinstance(self.content, list):
            return
        for index, part in enumerate(self.content):
            if part.readable_text() is None:
                refuse_media(part.kind, f"{name}.content[{index}]")

    def _text(self) -> str | list[Json] | None:
        """Returns the content, with a note in the place of each thing that is not text."""
        if isinstance(self.content, list) and self.content:
            return [_text_part(part) for part in self.content if part.type not in _THOUGHT_TYPES]
        if isinstance(self.content, str) and self.content:
            return self.content
        if self.refusal:
            return self.refusal
        if self.audio is not None:
            return left_out("audio")
        if self.content is None and not self.is_result and not self.tools:
            return None  # which only an assistant may have
        return ""


def _text_part(part: ContentPart) -> Json:
    text = part.readable_text()
    if text is None:
        note_ignored(f"messages[].content[].{part.kind}")
        text = left_out(part.kind)
    return {"type": "text", "text": text}


class Reasoning(Screened):
    """How to reason: OpenRouter's `reasoning`, or the `thinking` of Anthropic and of those who follow its form."""

    place: ClassVar[str] = "reasoning."
    harmless: ClassVar[Set[str]] = {"summary"}  # the whole reasoning is returned

    type: Literal["enabled", "adaptive", "auto", "disabled"] | None = None
    enabled: bool | None = None
    effort: str | None = None
    max_tokens: Limit | None = Field(default=None, validation_alias=AliasChoices("max_tokens", "budget_tokens"))
    exclude: bool = False
    clear_thinking: bool = True

    @property
    def is_on(self) -> bool | None:
        """Whether the model is to reason, or None if that is not said."""
        if self.type is not None:
            return self.type != "disabled"
        if self.enabled is None and self.max_tokens:
            return True
        return self.enabled


def _as_reasoning(given: Any) -> Any:
    """Reads a bare switch or effort as the object that has it."""
    if isinstance(given, bool):
        return {"enabled": given}
    if given in ("on", "off"):
        return {"enabled": given == "on"}
    if isinstance(given, str):
        return {"effort": given}
    return given


class Conversation(Screened):
    """The fields that make a chat's prompt, besides its messages."""

    tools: Items[Tool] = Field([])
    functions: Items[Function] = Field([])
    documents: Items[Json] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool | None = None
    chat_template: str | None = None
    chat_template_kwargs: Json = Field({})
    verbosity: Literal["low", "medium", "high"] = "medium"
    reasoning_effort: str | None = None
    reasoning: Annotated[Reasoning, BeforeValidator(_as_reasoning)] = Reasoning()
    thinking: Annotated[Reasoning, BeforeValidator(_as_reasoning)] | None = None
    enable_thinking: bool | None = None
    preserve_thinking: bool | None = None

    @model_validator(mode="after")
    def _refuse_template(self) -> Self:
        if self.chat_template is not None:
            raise ApiError(400, "a request cannot bring a chat_template; start the server with one", "chat_template")
        return self

    @model_validator(mode="after")
    def _join_reasoning(self) -> Self:
        """Makes `reasoning` say all that either of the two objects says."""
        if self.thinking is not None:
            self.reasoning = self.thinking.model_copy(update=self.reasoning.model_dump(exclude_unset=True))
        return self

    def all_tools(self, messages: list[Message]) -> list[Tool]:
        if self.tools and self.functions:
            raise ApiError(400, "give tools or functions, not both", "functions")
        tools = self.tools or [Tool(function=function) for function in self.functions]
        return tools + [tool for message in messages for tool in message.tools]

    def chat(self, messages: list[Message], cache_salt: str | None = None) -> Chat:
        """Returns the request for these messages, with nothing yet about sampling or the choice of tools."""
        return Chat(
            messages=_with_rule(_plain_messages(messages), VERBOSITY_RULES.get(self.verbosity)),
            tools=[tool.as_function() for tool in self.all_tools(messages)],
            adds_special_tokens=bool(self.add_special_tokens),
            template_options=self._template_options() | {"cache_salt": cache_salt},
            variables=self._switch() | self.chat_template_kwargs,
        )

    def _template_options(self) -> Json:
        options: Json = {
            "add_generation_prompt": not self.continue_final_message,
            "continue_final_message": self.continue_final_message,
            "reasoning_effort": self.reasoning_effort or self.reasoning.effort,
            "documents": self.documents,
        }
        if self.add_generation_prompt is not None:
            options["add_generation_prompt"] = self.add_generation_prompt
        if self.preserve_thinking is not None:
            options["keep_reasoning"] = self.preserve_thinking
        elif not self.reasoning.clear_thinking:
            options["keep_reasoning"] = True
        return options

    def _switch(self) -> Json:
        """Returns the template's variable that turns reasoning on or off, if the request does so."""
        is_on = self.reasoning.is_on if self.enable_thinking is None else self.enable_thinking
        return {} if is_on is None else {"enable_thinking": is_on}


def _plain_messages(messages: list[Message]) -> list[Json]:
    """Returns the messages as templates take them. Only a user's present question is refused for its media."""
    question = _question_index(messages)
    if question is not None:
        messages[question].check_readable(f"messages[{question}]")
    plain = []
    num_legacy_calls = 0
    for message in messages:
        if message.function_call is not None:
            num_legacy_calls += 1
        plain.append(message.plain(legacy_id=f"call{num_legacy_calls:05}"))
    return plain


def _question_index(messages: list[Message]) -> int | None:
    """Returns where the user's message is that the reply is to answer, if the conversation ends in one.

    One that directly follows a tool's result does not count. A result can hold only text in this protocol, so clients
    pass a tool's images on in such a message.
    """
    turns = [index for index, message in enumerate(messages) if message.role not in ("system", "developer")]
    if not turns or messages[turns[-1]].role != "user":
        return None
    if len(turns) > 1 and messages[turns[-2]].is_result:
        return None
    return turns[-1]


def _with_rule(messages: list[Json], rule: str | None) -> list[Json]:
    """Returns the conversation with a rule after the system messages that open it."""
    if rule is None:
        return messages
    num_opening = 0
    while num_opening < len(messages) and messages[num_opening]["role"] in ("system", "developer"):
        num_opening += 1
    return [*messages[:num_opening], {"role": "system", "content": rule}, *messages[num_opening:]]
