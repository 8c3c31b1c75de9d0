"""The tokenizer that users get. Every public name in it is part of the public interface."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from braid.text.chat import ChatOptions, ChatRenderer
from braid.text.codec import Codec
from braid.text.messages import Message


class Tokenizer:
    """A model's tokenizer and chat template, under the names that transformers gives them."""

    def __init__(
        self, codec: Codec, renderer: ChatRenderer, named_tokens: Mapping[str, str], chat_template: str | None
    ) -> None:
        self._codec = codec
        self._renderer = renderer
        self.all_special_ids = sorted(codec.control_tokens.values())
        self.chat_template = chat_template
        self.bos_token = named_tokens.get("bos_token")
        self.eos_token = named_tokens.get("eos_token")
        self.pad_token = named_tokens.get("pad_token")
        self.bos_token_id = codec.id_of(self.bos_token) if self.bos_token else None
        self.eos_token_id = codec.id_of(self.eos_token) if self.eos_token else None
        self.pad_token_id = codec.id_of(self.pad_token) if self.pad_token else None

    def __len__(self) -> int:
        return self._codec.size

    def encode(self, text: str, add_special_tokens: bool = True, split_special_tokens: bool = False) -> list[int]:
        """Returns the text's token ids. With `split_special_tokens`, a control token's spelling is ordinary text."""
        return self._codec.encode(
            text, add_special_tokens=add_special_tokens, split_special_tokens=split_special_tokens
        )

    def decode(self, token_ids: int | Iterable[int], skip_special_tokens: bool = False) -> str:
        """Returns the text of one token or of several."""
        listed = list(token_ids) if isinstance(token_ids, Iterable) else [token_ids]
        return self._codec.decode(listed, skip_special_tokens=skip_special_tokens)

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        """Returns the id of one token, or a list for several. A token that the vocabulary lacks gives None."""
        if isinstance(tokens, str):
            return self._codec.id_of(tokens)
        return [self._codec.id_of(token) for token in tokens]

    def convert_ids_to_tokens(self, ids: int | Iterable[int]) -> Any:
        """Returns the spelling of one id, or a list for several. An id that the vocabulary lacks gives None."""
        if isinstance(ids, Iterable):
            return [self._codec.spelling_of(token) for token in ids]
        return self._codec.spelling_of(ids)

    def apply_chat_template(self, conversation: Sequence[Message], *, tokenize: bool = True, **options: Any) -> Any:
        """Returns a conversation's prompt, as token ids or as text. An unknown option is a variable of the template."""
        chat_options = ChatOptions(
            tools=options.pop("tools", None),
            chat_template=options.pop("chat_template", None),
            add_generation_prompt=options.pop("add_generation_prompt", False),
            continue_final_message=options.pop("continue_final_message", False),
            chat_template_kwargs=options,
        )
        rendered = self._renderer.render(conversation, chat_options)
        return self._renderer.encode(rendered) if tokenize else rendered.text
