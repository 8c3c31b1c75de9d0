"""Holds a reply to a grammar, with llguidance.

The grammar binds from the answer's first token. Reasoning is free, except that the turn cannot end inside it.
"""

import copy
from collections.abc import Set
from typing import NamedTuple, Self

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from braid.errors import BraidError
from braid.text.dialect import THINK, THINK_END, Start
from braid.text.grammar import Grammar
from braid.text.tokenizer import Tokenizer


class Vocabulary:
    """A tokenizer as llguidance takes it. Building one takes up to a second."""

    def __init__(self, tokenizer: Tokenizer, size: int, eos_tokens: Set[int]) -> None:
        if not eos_tokens:
            raise BraidError("structured outputs need an end-of-sequence token, and this model names none")
        self.tokens = [tokenizer._bytes_of(token) for token in range(size)]
        self.special_token_ids = [token for token in tokenizer.all_special_ids if token < size]
        self.eos_tokens, self.eos_token_id, self.bos_token_id = eos_tokens, min(eos_tokens), None
        self._tokenizer, num_bytes = tokenizer, -(-size // 32) * 4
        self.all_but_ends = (2 ** (8 * num_bytes) - 1 - sum(2**token for token in eos_tokens)).to_bytes(
            num_bytes, "little"
        )
        self.compiled = LLTokenizer(TokenizerWrapper(self), eos_token=sorted(eos_tokens))

    def __call__(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)


class _State(NamedTuple):
    phase: Start
    text: bytes = b""  # the end of the reasoning, or all of a reply that may yet open with it


class GrammarConstraint:
    def __init__(self, vocabulary: Vocabulary, grammar: Grammar, start: Start) -> None:
        rules = {"answer": "answer", "open": f"{grammar.marker(THINK)} | answer"}
        self._vocabulary, self._state = vocabulary, _State(start)
        # One matcher serves a reply that answers at once, and the other the answer after reasoning.
        self._direct = self._compile(grammar.starting_with(rules[start])) if start != "thinking" else None
        self._reasoned = self._compile(grammar.starting_with(r'"\n"? "\n"? answer')) if start != "answer" else None

    def _compile(self, source: str) -> LLMatcher:
        matcher = LLMatcher(self._vocabulary.compiled, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
        if not matcher.is_error():
            matcher.compute_bitmask()
        if matcher.is_error():
            raise BraidError(f"the schema or grammar cannot be used: {matcher.get_error()[:300]}")
        return matcher

    def copy(self) -> Self:
        other = copy.copy(self)
        other._direct, other._reasoned = (each and each.deep_copy() for each in (self._direct, self._reasoned))
        return other

    def _matcher(self, state: _State) -> LLMatcher | None:
        return (
            None if state.phase == "thinking" else self._reasoned if state.text == THINK_END.encode() else self._direct
        )

    def _after(self, state: _State, token: int) -> _State:
        text = state.text + self._vocabulary.tokens[token]
        if state.phase == "thinking":
            has_ended = THINK_END.encode() in text
            return _State("answer", THINK_END.encode()) if has_ended else _State("thinking", text[-len(THINK_END) :])
        if state.phase == "open" and THINK.encode().startswith(text):
            return _State("thinking") if text == THINK.encode() else _State("open", text)
        return state if state.phase == "answer" else _State("answer")

    def advance(self, token: int) -> None:
        if matcher := self._matcher(self._state):
            matcher.consume_token(token)
        self._state = self._after(self._state, token)

    def allowed(self, drafts: list[int]) -> tuple[bytes, bool]:
        state, used = self._state, []
        try:
            for token in drafts:
                if matcher := self._matcher(state):
                    if token in self._vocabulary.eos_tokens or not matcher.try_consume_tokens([token]):
                        return b"", False  # no reply goes on after this draft
                    used.append(matcher)
                state = self._after(state, token)
            if not (matcher := self._matcher(state)):
                return self._vocabulary.all_but_ends, False
            mask = matcher.compute_bitmask()
            return (bytes(len(mask)) if matcher.is_error() else mask), matcher.is_stopped()
        finally:
            for matcher in reversed(used):
                matcher.rollback(1)

    def error(self) -> str:
        return " ".join(each.get_error()[:300] for each in (self._direct, self._reasoned) if each and each.is_error())
