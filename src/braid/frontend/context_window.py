"""Refuses a prompt that does not fit into the model's context, or cuts it on request."""

import itertools
from collections.abc import Callable, Collection, Iterable, Sized
from typing import Any

from braid.config.sampling_params import ALL_THAT_FITS, SamplingParams
from braid.errors import ContextLengthError
from braid.text.codec import Codec

# A text is huge if it is longer than both of these allow. Encoding all of it would take seconds.
_HUGE_TEXT_CHARACTERS = 2**18
_HUGE_CHARACTERS_PER_TOKEN = 8  # of the context
_CUT_TOKENS = 2  # that the beginning of a text may have in excess, for being cut inside a word
_UNSURE_TOKENS = 64  # at the beginning of a text's end, which may differ from those of the whole text


class ContextWindow:
    """The tokens that a prompt and its reply may have together."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._huge_characters = max(_HUGE_TEXT_CHARACTERS, _HUGE_CHARACTERS_PER_TOKEN * size)

    def num_kept(self, params: SamplingParams) -> int | None:
        """Returns how many of a prompt's last tokens are kept, or None if the prompt is not to be cut."""
        if params.truncate_prompt_tokens != ALL_THAT_FITS:
            return params.truncate_prompt_tokens
        if params.max_tokens is not None and params.max_tokens < self._size:
            return self._size - params.max_tokens
        return self._size - 1

    def fit(self, tokens: Any, num_kept: int | None) -> tuple[Any, bool]:
        """Returns the last `num_kept` of a prompt's tokens, which are not checked yet, and whether it had more."""
        if isinstance(tokens, Iterable) and not isinstance(tokens, Sized):
            tokens = list(itertools.islice(tokens, self._size))  # an iterator may never end
            self._refuse_long(tokens)
        elif hasattr(tokens, "tolist"):
            tokens = tokens.tolist()
        is_truncated = False
        if num_kept is not None and isinstance(tokens, Collection) and len(tokens) > num_kept:
            tokens = list(itertools.islice(tokens, len(tokens) - num_kept, None))
            is_truncated = True
        self._refuse_long(tokens)
        return tokens, is_truncated

    def refuse_huge(self, text: str, codec: Codec) -> None:
        """Refuses a huge text whose beginning alone fills the context."""
        if len(text) <= self._huge_characters:
            return
        beginning = codec.encode(text[: self._huge_characters], add_special_tokens=True)
        num_tokens = len(beginning) - _CUT_TOKENS
        if num_tokens >= self._size:
            raise ContextLengthError(f"more than {num_tokens}", self._size)

    def encode_end(self, text: str, encode: Callable[[str], list[int]]) -> list[int]:
        """Returns a text's token ids, or of a huge text only its last, but then more than fill the context."""
        if len(text) > self._huge_characters:
            end = encode(text[-self._huge_characters :])[_UNSURE_TOKENS:]
            if len(end) > self._size:
                return end
        return encode(text)

    def _refuse_long(self, tokens: object) -> None:
        if isinstance(tokens, Sized) and len(tokens) >= self._size:
            raise ContextLengthError(str(len(tokens)), self._size)
