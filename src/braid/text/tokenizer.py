"""A model's tokenizer and chat template. The public methods have transformers' names."""

import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import tokenizers

from braid import validation as check
from braid.errors import BraidError
from braid.text import template
from braid.text.messages import Message, normalize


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
        return list(inner.encode(check.text("the text", text), add_special_tokens=add_special_tokens).ids)

    def decode(self, token_ids: int | Iterable[int], skip_special_tokens: bool = False) -> str:
        ids = list(token_ids) if isinstance(token_ids, Iterable) else [token_ids]
        return str(self._inner.decode(ids, skip_special_tokens=skip_special_tokens))

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        return self._inner.token_to_id(tokens) if isinstance(tokens, str) else [*map(self._inner.token_to_id, tokens)]

    def convert_ids_to_tokens(self, ids: int | Iterable[int]) -> Any:
        return [*map(self._inner.id_to_token, ids)] if isinstance(ids, Iterable) else self._inner.id_to_token(ids)

    def apply_chat_template(self, conversation: Sequence[Message], *, tokenize: bool = True, **options: Any) -> Any:
        """The prompt's token ids, or its text."""
        text, token_ids = self._chat_prompt(conversation, **options)
        return token_ids if tokenize else text

    @cached_property
    def _literal(self) -> tokenizers.Tokenizer:
        literal = tokenizers.Tokenizer.from_str(self._inner.to_str())
        literal.encode_special_tokens = True
        return literal

    @cached_property
    def _control_pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self._special, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def _chat_prompt(
        self,
        conversation: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        **variables: Any,
    ) -> tuple[str, list[int]]:
        """The text and its ids. Only the template and the assistant's own turns can write control tokens: one that
        is spelled in any other message stays text."""
        source = chat_template or self._templates.get("tool_use" if tools else "default") or self.chat_template
        if not source:
            raise BraidError("this model has no chat template; give one as chat_template, or use a plain prompt")
        if continue_final_message and add_generation_prompt:
            raise BraidError("continue_final_message needs add_generation_prompt=False")
        messages = normalize(conversation)
        split, end = secrets.token_hex(16), secrets.token_hex(16)  # marks that no message can contain
        for message in messages:
            if message["role"] != "assistant":
                message["content"] = self._control_pattern.sub(lambda m: m[0][0] + split + m[0][1:], message["content"])
        if continue_final_message:
            messages[-1]["content"] += end
        given = {"messages": messages, "tools": tools, "add_generation_prompt": add_generation_prompt}
        marked = template.render(source, {**self._named_tokens, "documents": None, **variables, **given})
        if continue_final_message and end not in marked:
            raise BraidError("the chat template drops the final message, so it cannot be continued")
        marked = marked.partition(end)[0]
        if split not in marked:
            return marked, self.encode(marked, add_special_tokens=False)
        token_ids = []
        for index, piece in enumerate(self._control_pattern.split(marked)):
            token_ids += [self._special[piece]] if index % 2 else self.encode(piece.replace(split, ""), False, True)
        return marked.replace(split, ""), token_ids
