"""Holds a reply to a grammar, with llguidance.

The grammar binds from the answer's first token. Reasoning is free, except that the turn cannot end inside it.
"""

import copy
from collections.abc import Set
from typing import NamedTuple, Self

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from braid.core.arithmetic import round_up
from braid.errors import BraidError
from braid.text.codec import Codec
from braid.text.dialect import THINK, THINK_END, Start
from braid.text.grammar import Grammar

_MASK_WORD_BITS = 32  # llguidance's masks have a bit for each token, in whole words of this size
_MAX_ERROR_CHARACTERS = 300
_THINK_BYTES = THINK.encode()
_THINK_END_BYTES = THINK_END.encode()


class Vocabulary:
    """A vocabulary as llguidance takes it. Building one takes up to a second."""

    def __init__(self, codec: Codec, size: int, eos_tokens: Set[int]) -> None:
        if not eos_tokens:
            raise BraidError("structured outputs need an end-of-sequence token, and this model names none")
        self._codec = codec
        self.eos_tokens = eos_tokens
        self.mask_without_eos = _mask_without(eos_tokens, size)

        # `TokenizerWrapper` reads these four attributes, and calls the object to encode text.
        self.tokens = [codec.bytes_of(token) for token in range(size)]
        self.special_token_ids = sorted(token for token in codec.control_tokens.values() if token < size)
        self.eos_token_id = min(eos_tokens)
        self.bos_token_id = None
        self.compiled = LLTokenizer(TokenizerWrapper(self), eos_token=sorted(eos_tokens))

    def __call__(self, text: str) -> list[int]:
        return self._codec.encode(text, add_special_tokens=False, split_special_tokens=True)


def _mask_without(tokens: Set[int], vocab_size: int) -> bytes:
    """Returns the mask that allows all tokens but these."""
    num_bits = round_up(vocab_size, _MASK_WORD_BITS)
    bits = (1 << num_bits) - 1
    for token in tokens:
        bits &= ~(1 << token)
    return bits.to_bytes(num_bits // 8, "little")


class _State(NamedTuple):
    """How far a reply has come."""

    phase: Start
    text: bytes = b""  # while it thinks, its last bytes; while it is open, all of them
    has_reasoned: bool = False  # whether the answer comes after reasoning


class GrammarConstraint:
    """Says which tokens may come next in one reply. It is the engine's `Constraint`."""

    def __init__(self, vocabulary: Vocabulary, grammar: Grammar, start: Start) -> None:
        self._vocabulary = vocabulary
        self._state = _State(start)
        self._direct: LLMatcher | None = None  # for a reply that answers at once
        self._reasoned: LLMatcher | None = None  # for the answer after reasoning
        if start == "answer":
            self._direct = self._compile(grammar.starting_with("answer"))
        elif start == "open":
            self._direct = self._compile(grammar.starting_with(f"{grammar.marker(THINK)} | answer"))
        if start != "answer":
            self._reasoned = self._compile(grammar.starting_with(r'"\n"? "\n"? answer'))

    def copy(self) -> Self:
        """Returns a constraint in the same state, which advances independently."""
        twin = copy.copy(self)
        if self._direct:
            twin._direct = self._direct.deep_copy()
        if self._reasoned:
            twin._reasoned = self._reasoned.deep_copy()
        return twin

    def advance(self, token: int) -> None:
        """Takes the reply's next token."""
        if matcher := self._matcher(self._state):
            matcher.consume_token(token)
        self._state = self._after(self._state, token)

    def allowed(self, drafts: list[int]) -> tuple[bytes, bool]:
        """Returns the mask of the tokens that may follow these drafts, and whether nothing is left but to end.

        The mask is empty if no reply goes on after the drafts. The constraint is left as it was.
        """
        state = self._state
        advanced = []  # a matcher for each draft that it has consumed
        try:
            for token in drafts:
                if matcher := self._matcher(state):
                    if token in self._vocabulary.eos_tokens or not matcher.try_consume_tokens([token]):
                        return b"", False
                    advanced.append(matcher)
                state = self._after(state, token)
            matcher = self._matcher(state)
            if matcher is None:
                return self._vocabulary.mask_without_eos, False
            mask = matcher.compute_bitmask()
            if matcher.is_error():
                mask = bytes(len(mask))  # allows no token, so the sequence fails
            return mask, matcher.is_stopped()
        finally:
            for matcher in reversed(advanced):
                matcher.rollback(1)

    def error(self) -> str:
        """Returns why no token is allowed, or "" if no matcher has failed."""
        failed = [matcher for matcher in (self._direct, self._reasoned) if matcher and matcher.is_error()]
        return " ".join(map(_error_of, failed))

    def _compile(self, source: str) -> LLMatcher:
        matcher = LLMatcher(self._vocabulary.compiled, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
        if not matcher.is_error():
            matcher.compute_bitmask()  # some faults show only in the first mask
        if matcher.is_error():
            raise BraidError(f"the schema or grammar cannot be used: {_error_of(matcher)}")
        return matcher

    def _matcher(self, state: _State) -> LLMatcher | None:
        """Returns the matcher that binds in this state. None binds during reasoning."""
        if state.phase == "thinking":
            return None
        return self._reasoned if state.has_reasoned else self._direct

    def _after(self, state: _State, token: int) -> _State:
        """Returns the state that follows a token."""
        if state.phase == "answer":
            return state
        text = state.text + self._vocabulary.tokens[token]
        if state.phase == "thinking":
            if _THINK_END_BYTES in text:
                return _State("answer", has_reasoned=True)
            return _State("thinking", text[-len(_THINK_END_BYTES) :])
        if text == _THINK_BYTES:
            return _State("thinking")
        if _THINK_BYTES.startswith(text):
            return _State("open", text)
        return _State("answer")


def _error_of(matcher: LLMatcher) -> str:
    return matcher.get_error()[:_MAX_ERROR_CHARACTERS]
