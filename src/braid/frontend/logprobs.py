"""Logprobs as callers see them: a mapping from token id to `Logprob`."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from numbers import Integral

import numpy as np
from numpy.typing import NDArray

from braid.config.outputs import Logprob
from braid.core.draw import Logprobs

Spell = Callable[[int], str | None]


class _WholeVocabulary(Mapping[int, Logprob]):
    """Makes entries as they are read: four bytes a token, where a dict would take two hundred."""

    def __init__(self, token: int, values: NDArray[np.float32], spell: Spell) -> None:
        self._token, self._values, self._spell = token, values, spell

    @cached_property
    def _ranks(self) -> NDArray[np.int32]:
        ranks = np.empty(len(self), np.int32)
        ranks[np.argsort(-self._values, kind="stable")] = np.arange(1, len(self) + 1)
        return ranks

    def __getitem__(self, token: int) -> Logprob:
        if not isinstance(token, Integral) or not 0 <= token < len(self):
            raise KeyError(token)
        return Logprob(self._values.item(token), self._ranks.item(token), self._spell(token))

    def __iter__(self) -> Iterator[int]:
        yield self._token
        yield from (token for token in np.argsort(self._ranks).tolist() if token != self._token)

    def __len__(self) -> int:
        return len(self._values)


def describe(token: int, logprobs: Logprobs, spell: Spell) -> Mapping[int, Logprob]:
    """The position's own token comes first, then the others by rank."""
    if len(logprobs.top_tokens) < len(logprobs.top_logprobs):
        return _WholeVocabulary(token, logprobs.top_logprobs, spell)
    entries = {token: Logprob(logprobs.logprob, logprobs.rank, spell(token))}
    ranked = zip(logprobs.top_tokens.tolist(), logprobs.top_logprobs.tolist(), strict=True)
    return entries | {each: Logprob(value, rank, spell(each)) for rank, (each, value) in enumerate(ranked, 1)}
