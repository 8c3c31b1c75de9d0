"""Drafts what followed the last time that the sequence ended the same way, which is also called prompt lookup."""

import sys
from itertools import cycle, islice
from weakref import WeakKeyDictionary

from braid.engine.chunk import Chunk
from braid.engine.drafting.drafter import Drafter
from braid.engine.sequence import Sequence


class NgramDrafter(Drafter):
    """Looks for an earlier occurrence of a sequence's last `shortest` to `longest` tokens."""

    def __init__(self, shortest: int, longest: int) -> None:
        self._lengths = range(shortest, longest + 1)
        # Each sequence as a string with a character for each token. str.rfind searches that faster than an index could
        # be built.
        self._texts: WeakKeyDictionary[Sequence, str] = WeakKeyDictionary()

    def propose(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            if not chunk.max_drafts:
                continue
            sequence = chunk.sequence
            match_end = self._match_end(self._text_of(sequence))
            if match_end is not None:
                start = sequence.num_placeholders + match_end
                following = sequence.token_ids[start : start + chunk.max_drafts]
                # What follows the match may run into the end of the sequence, and is then taken to repeat.
                chunk.drafts = list(islice(cycle(following), chunk.max_drafts))

    def _text_of(self, sequence: Sequence) -> str:
        """Returns a sequence's tokens as a string. Placeholders are left out, since they stand for no token."""
        text = self._texts.get(sequence, "")
        new_tokens = sequence.token_ids[sequence.num_placeholders + len(text) :]
        text += "".join(chr(token % sys.maxunicode) for token in new_tokens)
        self._texts[sequence] = text
        return text

    def _match_end(self, text: str) -> int | None:
        """Returns the index after the latest of the longest earlier occurrences of the text's ending, if it has any."""
        match_end = None
        search_end = len(text) - 1  # the ending must not match itself
        for length in self._lengths:
            start = text.rfind(text[-length:], 0, search_end)
            if start < 0:
                break
            match_end = start + length
            search_end = match_end  # a longer match ends with a shorter one, so it cannot end later
        return match_end
