"""A model's tokenizer and chat template. The public methods have transformers' names."""

import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import tokenizers

from braid.core import validation as check
from braid.errors import BraidError
from braid.text import template
from braid.text.dialect import Start, Tools, detect
from braid.text.messages import Message, adapt, normalize

_RENDER_OPTIONS = ("tools", "chat_template", "add_generation_prompt", "continue_final_message")
_LONG_TEXT = 2**13  # characters; longer ones are encoded by a call that lets other threads run

# Byte-level vocabularies spell the bytes that are not printable with the letters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {256 + number: byte for number, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


class Rendered(NamedTuple):
    """A chat's prompt. Marks in it break up the control tokens that must stay text."""

    marked: str
    mark: str
    start: Start

    @property
    def text(self) -> str:
        return self.marked.replace(self.mark, "")


class Tokenizer:
    def __init__(
        self, inner: tokenizers.Tokenizer, named_tokens: Mapping[str, str], templates: Mapping[str, str]
    ) -> None:
        inner.no_truncation()
        inner.no_padding()
        self._inner = inner
        self._named_tokens = named_tokens  # bos_token and the like
        self._templates = templates  # "default", and perhaps "tool_use"
        self._special = {token.content: id for id, token in inner.get_added_tokens_decoder().items() if token.special}
        self.all_special_ids = sorted(self._special.values())
        self.chat_template = templates.get("default")
        self.bos_token, self.eos_token, self.pad_token = (
            named_tokens.get(f"{kind}_token") for kind in ("bos", "eos", "pad")
        )
        self.bos_token_id, self.eos_token_id, self.pad_token_id = (
            self.convert_tokens_to_ids(token) if token else None
            for token in (self.bos_token, self.eos_token, self.pad_token)
        )

    def __len__(self) -> int:
        return int(self._inner.get_vocab_size())

    def encode(self, text: str, add_special_tokens: bool = True, split_special_tokens: bool = False) -> list[int]:
        """With `split_special_tokens`, the spelling of a control token is ordinary text."""
        inner = self._literal if split_special_tokens else self._inner
        if len(check.text("the text", text)) > _LONG_TEXT:
            return list(inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)
        return list(inner.encode(text, add_special_tokens=add_special_tokens).ids)

    def decode(self, token_ids: int | Iterable[int], skip_special_tokens: bool = False) -> str:
        ids = list(token_ids) if isinstance(token_ids, Iterable) else [token_ids]
        return str(self._inner.decode(ids, skip_special_tokens=skip_special_tokens))

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        return self._inner.token_to_id(tokens) if isinstance(tokens, str) else [*map(self._inner.token_to_id, tokens)]

    def convert_ids_to_tokens(self, ids: int | Iterable[int]) -> Any:
        return [*map(self._inner.id_to_token, ids)] if isinstance(ids, Iterable) else self._inner.id_to_token(ids)

    def apply_chat_template(self, conversation: Sequence[Message], *, tokenize: bool = True, **options: Any) -> Any:
        """The prompt's token ids, or its text."""
        known: dict[str, Any] = {"add_generation_prompt": False}
        known |= {name: options.pop(name) for name in _RENDER_OPTIONS if name in options}
        rendered = self._render(conversation, **known, chat_template_kwargs=options)
        return self._encode_chat(rendered) if tokenize else rendered.text

    @cached_property
    def _token_bytes(self) -> list[bytes]:
        """By id. A token may hold part of a character."""
        added = {id: token.content for id, token in self._inner.get_added_tokens_decoder().items()}
        vocabulary = self._inner.get_vocab()
        is_byte_level = self.decode(vocabulary.get("\u0100", [])) == "\0"
        spellings = [b""] * (max(vocabulary.values(), default=-1) + 1)
        for token, id in vocabulary.items():
            if id in added:
                spellings[id] = token.encode()
            elif is_byte_level:
                spellings[id] = token.translate(_BYTES).encode("latin-1", "replace")
            else:
                is_byte = re.fullmatch("<0x[0-9A-F]{2}>", token)
                spellings[id] = bytes.fromhex(token[3:5]) if is_byte else token.replace("\u2581", " ").encode()
        return spellings

    def _bytes_of(self, token: int) -> bytes:
        return self._token_bytes[token] if token < len(self._token_bytes) else b""

    def _template(self, has_tools: bool) -> str:
        return self._templates.get("tool_use" if has_tools else "default") or self.chat_template or ""

    @cached_property
    def _literal(self) -> tokenizers.Tokenizer:
        literal = tokenizers.Tokenizer.from_str(self._inner.to_str())
        literal.encode_special_tokens = True
        return literal

    @cached_property
    def _control_pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self._special, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def _render(
        self,
        conversation: Sequence[Message],
        *,
        tools: Tools | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> Rendered:
        """Only the template and the assistant's own turns can write control tokens: one that is spelled anywhere
        else stays text."""
        if not (source := chat_template or self._template(bool(tools))):
            raise BraidError("this model has no chat template; give one as chat_template, or use a plain prompt")
        if continue_final_message and add_generation_prompt:
            raise BraidError("continue_final_message needs add_generation_prompt=False")
        mark, end, dialect = secrets.token_hex(16), secrets.token_hex(16), detect(source)  # no message has these

        def as_text(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {as_text(key): as_text(each) for key, each in value.items()}
            if isinstance(value, list | tuple):
                return [as_text(each) for each in value]
            return (
                self._control_pattern.sub(lambda m: m[0][0] + mark + m[0][1:], value)
                if isinstance(value, str)
                else value
            )

        tools, variables = as_text(tools), as_text(chat_template_kwargs or {})
        messages = adapt(
            [each if each["role"] == "assistant" else as_text(each) for each in normalize(conversation)], tools, dialect
        )
        continued = messages[-1]["content"] if continue_final_message else None
        if continue_final_message:
            messages[-1]["content"] += end
        given = {"messages": messages, "tools": tools, "add_generation_prompt": add_generation_prompt}
        marked = template.render(source, {**self._named_tokens, "documents": None, **variables, **given})
        if continue_final_message and end not in marked:
            raise BraidError("the chat template drops the final message, so it cannot be continued")
        marked = marked.partition(end)[0]
        return Rendered(marked, mark, dialect.start_after(marked, continued))

    def _encode_chat(self, rendered: Rendered) -> list[int]:
        if rendered.mark not in rendered.marked:
            return self.encode(rendered.marked, add_special_tokens=False)
        token_ids = []
        for index, piece in enumerate(self._control_pattern.split(rendered.marked)):
            token_ids += (
                [self._special[piece]] if index % 2 else self.encode(piece.replace(rendered.mark, ""), False, True)
            )
        return token_ids
