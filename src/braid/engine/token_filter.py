"""Rules tokens out: those that a request does not allow, and those that would complete one of its bad words."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from braid.core.arithmetic import round_up

_MASK_WORD_BITS = 32  # see `Draw.allowed`


@dataclass(slots=True)
class _Ending:
    """A run of tokens that a reply may end in: a node in a tree that is read from the last token backwards."""

    banned: list[int] = field(default_factory=list)  # the tokens that would complete a bad word after this run
    longer: dict[int, "_Ending"] = field(default_factory=dict)  # by the token that comes before this run


class TokenFilter:
    """A request's allowed tokens and bad words. It never changes, so the request's choices share one."""

    def __init__(self, vocab_size: int, allowed: Sequence[int] | None, bad_words: Iterable[Sequence[int]]) -> None:
        """`allowed` is None if all tokens are. Each bad word is a list of at least one token."""
        self.num_recent = 0  # how many of a reply's last tokens `banned_after` needs
        self._root = _Ending()
        for *beginning, last in bad_words:
            self.num_recent = max(self.num_recent, len(beginning))
            ending = self._root
            for token in reversed(beginning):
                ending = ending.longer.setdefault(token, _Ending())
            ending.banned.append(last)

        is_allowed = np.zeros(round_up(vocab_size, _MASK_WORD_BITS), np.bool_)
        is_allowed[slice(vocab_size) if allowed is None else list(allowed)] = True
        is_allowed[self._root.banned] = False
        self._bits = np.packbits(is_allowed, bitorder="little")
        self._mask = self._bits.tobytes()

    def narrowed(self, mask: bytes) -> bytes:
        """Returns a `Draw.allowed` without the tokens that are ruled out wherever they stand."""
        if not mask:
            return self._mask
        return (np.frombuffer(mask, np.uint8, len(self._bits)) & self._bits).tobytes()

    def banned_after(self, recent: list[int]) -> list[int]:
        """Returns the tokens that would complete a bad word of several tokens, after a reply that ends in these."""
        banned = []
        ending = self._root
        for token in reversed(recent):
            if token not in ending.longer:
                break
            ending = ending.longer[token]
            banned += ending.banned
        return banned
