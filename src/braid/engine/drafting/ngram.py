"""Drafts what followed the last time that the sequence ended the same way."""

import sys
from weakref import WeakKeyDictionary

from braid.engine.chunk import Chunk
from braid.engine.drafting.drafter import Drafter
from braid.engine.sequence import Sequence


class NgramDrafter(Drafter):
    def __init__(self, shortest: int, longest: int) -> None:
        self._lengths = range(shortest, longest + 1)
        # Each sequence with a character for a token, which str.rfind searches faster than an index is built.
        self._texts: WeakKeyDictionary[Sequence, str] = WeakKeyDictionary()

    def propose(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            if chunk.max_drafts and (following := self._after_match(chunk.sequence)) is not None:
                # What follows may run into the end, and is then taken to repeat.
                period = chunk.sequence.token_ids[following : following + chunk.max_drafts]
                chunk.drafts = (period * chunk.max_drafts)[: chunk.max_drafts]

    def _after_match(self, sequence: Sequence) -> int | None:
        """Where the latest of the longest matches ends."""
        text = self._texts.get(sequence, "")
        text += "".join(chr(token % sys.maxunicode) for token in sequence.token_ids[len(text) :])
        self._texts[sequence], following = text, None
        for length in self._lengths:
            if (start := text.rfind(text[-length:], 0, following or len(text) - 1)) < 0:
                break
            following = start + length
        return following
