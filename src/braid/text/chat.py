"""Renders a conversation into a prompt with the model's chat template.

Only the template and the assistant's own turns may write control tokens. Where anything else spells one, a random
*mark* is put inside the spelling before the template runs. The encoder then sees no control token there, and encodes
the spelling, without the mark, as ordinary text.
"""

import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from braid.errors import BraidError
from braid.text import template
from braid.text.codec import Codec
from braid.text.dialect import Start, Tools, detect
from braid.text.messages import Message, adapt, normalize

_MARK_BYTES = 16  # random ones: enough that no message contains a mark
_MATCHES_NOTHING = "(?!)"


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """What a caller may say about how a conversation is rendered."""

    tools: Tools | None = None
    chat_template: str | None = None  # in place of the model's
    chat_template_kwargs: Mapping[str, Any] | None = None  # further variables for the template
    add_generation_prompt: bool = True
    continue_final_message: bool = False


class RenderedChat(NamedTuple):
    """A conversation as the text of a prompt."""

    marked_text: str
    mark: str
    start: Start  # of the reply that follows

    @property
    def text(self) -> str:
        return self.marked_text.replace(self.mark, "")


class ChatRenderer:
    """Turns conversations into prompts, and those into token ids."""

    def __init__(
        self,
        codec: Codec,
        named_tokens: Mapping[str, str],
        templates: Mapping[str, str],
        fallback_template: Callable[[], str | None],
    ) -> None:
        self._codec = codec
        self._named_tokens = named_tokens  # bos_token and the like, which templates use as variables
        self._templates = templates  # "default", and perhaps "tool_use"
        self._fallback_template = fallback_template  # serves where `templates` has none

    def template_source(self, *, has_tools: bool) -> str:
        """Returns the template for a conversation with or without tools, or "" if the model has none."""
        name = "tool_use" if has_tools else "default"
        return self._templates.get(name) or self._fallback_template() or ""

    def render(
        self, conversation: Sequence[Message], options: ChatOptions, *, model_reasons: bool = False
    ) -> RenderedChat:
        """Runs the template, and decides how the reply starts.

        `model_reasons` overrides the dialect of a template that shows no sign of reasoning.
        """
        source = options.chat_template or self.template_source(has_tools=bool(options.tools))
        if not source:
            raise BraidError("this model has no chat template; give one as chat_template, or use a plain prompt")
        if options.continue_final_message and options.add_generation_prompt:
            raise BraidError("continue_final_message needs add_generation_prompt=False")
        dialect = detect(source)
        if model_reasons:
            dialect = replace(dialect, reasons=True)

        mark = secrets.token_hex(_MARK_BYTES)
        tools = self._marked(options.tools, mark)
        variables = {
            **self._named_tokens,
            "documents": None,
            **self._marked(options.chat_template_kwargs or {}, mark),
            "tools": tools,
            "add_generation_prompt": options.add_generation_prompt,
        }
        messages = adapt(self._marked_messages(conversation, mark), tools, dialect)
        if options.continue_final_message:
            continued = messages[-1]["content"]
            text = _render_to_final_content(source, variables, messages)
        else:
            continued = None
            text = template.render(source, variables | {"messages": messages})
        return RenderedChat(text, mark, dialect.start_after(text, continued))

    def encode(self, rendered: RenderedChat) -> list[int]:
        """Returns the prompt's token ids, in which a marked control token is ordinary text."""
        codec = self._codec
        if rendered.mark not in rendered.marked_text:
            return codec.encode(rendered.marked_text, add_special_tokens=False)
        token_ids = []
        for index, piece in enumerate(self._control_pattern.split(rendered.marked_text)):
            is_control_token = index % 2 == 1  # `split` alternates between text and matches
            if is_control_token:
                token_ids.append(codec.control_tokens[piece])
            else:
                text = piece.replace(rendered.mark, "")
                token_ids += codec.encode(text, add_special_tokens=False, split_special_tokens=True)
        return token_ids

    @cached_property
    def _control_pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self._codec.control_tokens, key=len, reverse=True)
        alternatives = "|".join(map(re.escape, longest_first))
        return re.compile(f"({alternatives or _MATCHES_NOTHING})")

    def _marked_messages(self, conversation: Sequence[Message], mark: str) -> list[dict[str, Any]]:
        messages = []
        for message in normalize(conversation):
            is_trusted = message["role"] == "assistant"
            messages.append(message if is_trusted else self._marked(message, mark))
        return messages

    def _marked(self, value: Any, mark: str) -> Any:
        """Returns a copy of JSON-like data with the mark after the first character of each control token in it."""
        if isinstance(value, Mapping):
            return {self._marked(key, mark): self._marked(item, mark) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._marked(item, mark) for item in value]
        if isinstance(value, str):
            return self._control_pattern.sub(lambda match: match[0][:1] + mark + match[0][1:], value)
        return value


def _render_to_final_content(source: str, variables: dict[str, Any], messages: list[dict[str, Any]]) -> str:
    """Renders a conversation, and cuts off what the template writes after the final message's content."""
    end_mark = secrets.token_hex(_MARK_BYTES)
    *earlier, final = messages
    final = final | {"content": final["content"] + end_mark}
    text = template.render(source, variables | {"messages": [*earlier, final]})
    if end_mark not in text:
        raise BraidError("the chat template drops the final message, so it cannot be continued")
    return text.partition(end_mark)[0]
