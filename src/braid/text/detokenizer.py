"""Turns tokens into text as they arrive, and watches for stop strings."""

from collections.abc import Sequence, Set

from braid.text.codec import Codec

_INCOMPLETE = "\ufffd"  # what a decoder writes for the bytes of an unfinished character
_CONTEXT_TOKENS = 4


class Detokenizer:
    """Decodes one reply. It withholds only an unfinished character, and text that could begin a stop string."""

    def __init__(
        self, codec: Codec, prompt: list[int], *, skipped: Set[int], stops: Sequence[str], include_stop: bool
    ) -> None:
        self._decode = codec.decode
        self._skipped = skipped  # tokens that the text leaves out
        self._stops = stops
        self._include_stop = include_stop
        # New tokens are decoded after some old ones, since a decoder may strip a space from the start of its text.
        self._context = [token for token in prompt[-_CONTEXT_TOKENS:] if token not in skipped]
        if _INCOMPLETE in self._decode(self._context):
            self._context = []
        self._pending: list[int] = []  # the tokens after the context, whose text is not complete yet
        self._num_pending_given = 0  # characters of the pending tokens that have been passed on
        self._withheld = ""  # decoded text that could begin a stop string
        self.stopped_by: str | None = None  # the stop string that ended the text

    def push(self, token: int, may_stop: bool = True) -> str:
        """Takes the next token, and returns the text that it releases."""
        if token not in self._skipped:
            self._pending.append(token)
        new_text = self._decode_pending(is_final=False)
        if not self._stops:
            return new_text
        return self._release(new_text, may_stop)

    def flush(self) -> str:
        """Returns the text that is still withheld. Call it once, when the sequence has ended."""
        if self.stopped_by:
            return ""
        return self._withheld + self._decode_pending(is_final=True)

    def _decode_pending(self, is_final: bool) -> str:
        """Returns the characters that have been completed since the last call."""
        num_context_characters = len(self._decode(self._context))
        text = self._decode(self._context + self._pending)[num_context_characters:]
        complete = text if is_final else text.rstrip(_INCOMPLETE)
        new_text = complete[self._num_pending_given :]
        if text and complete == text:
            self._context = self._pending
            self._pending = []
            self._num_pending_given = 0
        else:
            self._num_pending_given = len(complete)
        return new_text

    def _release(self, new_text: str, may_stop: bool) -> str:
        """Returns the text up to a stop string, or up to where one could begin."""
        text = self._withheld + new_text
        if may_stop and (found := self._first_stop(text)):
            end, start, self.stopped_by = found
            return text[:end] if self._include_stop else text[:start]
        num_safe = self._num_safe_characters(text)
        self._withheld = text[num_safe:]
        return text[:num_safe]

    def _first_stop(self, text: str) -> tuple[int, int, str] | None:
        """Returns the end, start and spelling of the first stop string to be completed beyond the withheld text."""
        found = []
        for stop in self._stops:
            earliest_start = max(len(self._withheld) - len(stop) + 1, 0)
            start = text.find(stop, earliest_start)
            if start >= 0:
                found.append((start + len(stop), start, stop))
        return min(found, default=None)

    def _num_safe_characters(self, text: str) -> int:
        """Returns the length of the text without its longest ending that begins a stop string."""
        for start in range(len(text)):
            ending = text[start:]
            if any(stop.startswith(ending) for stop in self._stops):
                return start
        return len(text)
