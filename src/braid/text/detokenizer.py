"""Turns tokens into text as they arrive, and watches for stop strings."""

from collections.abc import Sequence, Set

from braid.text.tokenizer import Tokenizer

_INCOMPLETE = "\ufffd"
_CONTEXT_TOKENS = 4


class Detokenizer:
    """Withholds only the bytes of an unfinished character and text that could begin a stop string."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: list[int], skipped: Set[int], stops: Sequence[str], include_stop: bool
    ) -> None:
        self._decode, self._stops, self._include_stop = tokenizer.decode, stops, include_stop
        self._skipped = skipped
        # New tokens are decoded after some old ones, since a decoder may strip a space from the start of its text.
        self._context = [token for token in prompt[-_CONTEXT_TOKENS:] if token not in self._skipped]
        if _INCOMPLETE in self._decode(self._context):
            self._context = []
        self._pending: list[int] = []
        self._num_pending_given = 0  # characters of the pending tokens that are already in the text
        self._withheld = ""
        self.stopped_by: str | None = None

    def push(self, token: int, may_stop: bool = True) -> str:
        """The text that this token releases."""
        if token not in self._skipped:
            self._pending.append(token)
        return self._release(self._advance(final=False), may_stop)

    def flush(self) -> str:
        """The rest, once the sequence has ended."""
        return "" if self.stopped_by else self._withheld + self._advance(final=True)

    def _advance(self, final: bool) -> str:
        text = self._decode(self._context + self._pending)[len(self._decode(self._context)) :]
        complete = text if final else text.rstrip(_INCOMPLETE)
        new, self._num_pending_given = complete[self._num_pending_given :], len(complete)
        if text and complete == text:
            self._context, self._pending, self._num_pending_given = self._pending, [], 0
        return new

    def _release(self, new: str, may_stop: bool) -> str:
        if not self._stops:
            return new
        text, num_old = self._withheld + new, len(self._withheld)
        found = [
            (start + len(stop), start, stop)
            for stop in self._stops
            if may_stop and (start := text.find(stop, max(num_old - len(stop) + 1, 0))) >= 0
        ]
        if found:
            end, start, self.stopped_by = min(found)
            return text[: end if self._include_stop else start]
        starts = (start for start in range(len(text)) if any(stop.startswith(text[start:]) for stop in self._stops))
        safe = next(starts, len(text))
        self._withheld = text[safe:]
        return text[:safe]
