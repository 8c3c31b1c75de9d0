"""Gives logprobs the form that callers see: a mapping from token id to `Logprob`.

Spelling the entries of a long prompt takes seconds, which must not be the engine's. So `describe` only wraps the
numbers, and the entries are made by whoever reads them, or by `spell_out`.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from numbers import Integral

import numpy as np
from numpy.typing import NDArray

from braid.config.outputs import Logprob, RequestOutput
from braid.core.draw import Logprobs

Spell = Callable[[int], str | None]  # gives a token's text, or None without a tokenizer


def no_spelling(token: int) -> None:
    """Is the `Spell` of a reply without text."""


class _WholeVocabulary(Mapping[int, Logprob]):
    """The logprobs of all tokens. It makes entries as they are read: four bytes a token, where a dict takes 200."""

    def __init__(self, token: int, values: NDArray[np.float32], spell: Spell) -> None:
        self._token = token  # the position's own
        self._values = values  # by token id
        self._spell = spell

    @cached_property
    def _ranks(self) -> NDArray[np.int32]:
        """The rank of each token, by id. The best has rank 1."""
        best_first = np.argsort(-self._values, kind="stable")
        ranks = np.empty(len(self), np.int32)
        ranks[best_first] = np.arange(1, len(self) + 1)
        return ranks

    def __getitem__(self, token: int) -> Logprob:
        if not isinstance(token, Integral) or not 0 <= token < len(self):
            raise KeyError(token)
        return Logprob(self._values.item(token), self._ranks.item(token), self._spell(token))

    def __iter__(self) -> Iterator[int]:
        yield self._token
        for token in np.argsort(self._ranks).tolist():
            if token != self._token:
                yield token

    def __len__(self) -> int:
        return len(self._values)


class _BestTokens(Mapping[int, Logprob]):
    """The logprobs of a position's own token and of the most likely ones. It makes its entries when one is read."""

    def __init__(self, token: int, logprobs: Logprobs, spell: Spell) -> None:
        self._token = token
        self._logprobs = logprobs
        self._spell = spell

    @cached_property
    def entries(self) -> dict[int, Logprob]:
        logprobs = self._logprobs
        entries = {self._token: Logprob(logprobs.logprob, logprobs.rank, self._spell(self._token))}
        best_first = zip(logprobs.top_tokens.tolist(), logprobs.top_logprobs.tolist(), strict=True)
        for rank, (token, logprob) in enumerate(best_first, start=1):
            entries[token] = Logprob(logprob, rank, self._spell(token))
        return entries

    def __getitem__(self, token: int) -> Logprob:
        return self.entries[token]

    def __iter__(self) -> Iterator[int]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)


def describe(token: int, logprobs: Logprobs, spell: Spell) -> Mapping[int, Logprob]:
    """Returns the entries of one position: first its own token, and then the others by rank."""
    is_whole_vocabulary = len(logprobs.top_tokens) < len(logprobs.top_logprobs)
    if is_whole_vocabulary:
        return _WholeVocabulary(token, logprobs.top_logprobs, spell)
    return _BestTokens(token, logprobs, spell)


def spell_out(result: RequestOutput) -> RequestOutput:
    """Replaces a result's mappings with plain dicts, except those of a whole vocabulary, and returns the result."""
    if result.prompt_logprobs is not None:
        result.prompt_logprobs = [None if entries is None else _plain(entries) for entries in result.prompt_logprobs]
    for output in result.outputs:
        if output.logprobs is not None:
            output.logprobs = [_plain(entries) for entries in output.logprobs]
    return result


def _plain(entries: Mapping[int, Logprob]) -> Mapping[int, Logprob]:
    return entries.entries if isinstance(entries, _BestTokens) else entries
