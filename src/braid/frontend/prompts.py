"""Checks a request against the model before any of its work is queued."""

import dataclasses
import hashlib
import itertools
import random
from collections.abc import Iterable, Mapping, Sized
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from braid.checkpoint import Config
from braid.config.sampling_params import SamplingParams
from braid.core import validation as check
from braid.engine import Sequence
from braid.errors import BraidError, ContextLengthError
from braid.frontend.request import Request
from braid.text import Tokenizer
from braid.text.dialect import Dialect, Start
from braid.text.grammar import Grammar, ToolRule

if TYPE_CHECKING:
    from braid.text.constraint import GrammarConstraint, Vocabulary

Prompt = str | Mapping[str, Any]  # text, {"prompt": text} or {"prompt_token_ids": ids}, perhaps with a "cache_salt"

_TURN_ENDS = ("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|end_of_text|>")  # configs often list only one
_PUBLISHED_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_HUGE_TEXT = 2**18  # characters


class ChatPrompt(NamedTuple):
    text: str
    token_ids: list[int]
    start: Start
    cache_salt: str | None


class PromptReader:
    def __init__(
        self, tokenizer: Tokenizer | None, generation: Config, vocab_size: int, max_model_len: int, seed: int | None
    ) -> None:
        self._tokenizer, self._generation = tokenizer, generation
        self.vocab_size, self.max_model_len = vocab_size, max_model_len
        self._random, self._ids = random.Random(seed), itertools.count()
        listed = generation.values.get("eos_token_id")
        ends = list(listed) if isinstance(listed, list) else [listed]
        if tokenizer:
            named = set(tokenizer.convert_tokens_to_ids(_TURN_ENDS)) & set(tokenizer.all_special_ids)
            ends += [tokenizer.eos_token_id, *named]
        self._eos_tokens = frozenset(token for token in ends if isinstance(token, int) and 0 <= token < vocab_size)

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise BraidError("this model has no tokenizer.json; pass tokenizer=, or give prompt_token_ids")
        return self._tokenizer

    def default_params(self) -> SamplingParams:
        values = self._generation.values
        return SamplingParams(**{name: values[name] for name in _PUBLISHED_DEFAULTS if name in self._generation})

    def chat_prompt(self, messages: Any, cache_salt: str | None = None, **template_options: Any) -> ChatPrompt:
        rendered = self.tokenizer._render(messages, **template_options)
        self._refuse_huge(text := rendered.text)
        return ChatPrompt(text, self.tokenizer._encode_chat(rendered), rendered.start, cache_salt)

    def request(
        self,
        prompt: Prompt | ChatPrompt,
        params: SamplingParams | None,
        calls: ToolRule | None = None,
        kept: Iterable[str] = (),
    ) -> Request:
        """The control tokens that are `kept` stay in the text, for a parser to find."""
        if not isinstance(params, SamplingParams | None):
            raise BraidError(f"sampling_params must be a SamplingParams, not {type(params).__name__}")
        # A checked copy: the caller may have changed the fields, and may do so again.
        params = self.default_params() if params is None else dataclasses.replace(params)
        text, given_ids, start, salt = prompt if isinstance(prompt, ChatPrompt) else self._read(prompt)
        given_ids = given_ids.tolist() if hasattr(given_ids, "tolist") else given_ids
        if isinstance(given_ids, Sized) and len(given_ids) >= self.max_model_len:  # before each of them is looked at
            raise ContextLengthError(str(len(given_ids)), self.max_model_len)
        if not (token_ids := self.check_tokens("a prompt token id", given_ids)):
            raise BraidError("the prompt is empty")
        self.check_tokens("a logit_bias token id", params.logit_bias or ())
        self.check_tokens("a stop token id", params.stop_token_ids or ())
        for name in ("logprobs", "prompt_logprobs"):
            check.integer(name, getattr(params, name) or 0, -1, self.vocab_size)
        constraint = self._constraint(params, calls, start, token_ids) if params.structured_outputs or calls else None
        shared: dict[str, Any] = {
            "seed": self._random.getrandbits(64) if params.seed is None else params.seed,
            "max_length": self.max_model_len,
            "eos_tokens": self._eos_tokens,
            "cache_salt": "" if salt is None else hashlib.sha256(check.text("cache_salt", salt).encode()).hexdigest(),
        }
        sequences = [
            Sequence(token_ids, params, index=index, constraint=constraint and constraint.copy(), **shared)
            for index in range(params.n)
        ]
        tokenizer = self.tokenizer if params.stop else self._tokenizer if params.detokenize else None
        skipped = (
            set(tokenizer.all_special_ids) - set(tokenizer.convert_tokens_to_ids(kept))
            if tokenizer and params.skip_special_tokens
            else set()
        )
        return Request(str(next(self._ids)), text, sequences, tokenizer, skipped)

    @cached_property
    def _vocabulary(self) -> "Vocabulary":
        from braid.text.constraint import Vocabulary

        return Vocabulary(self.tokenizer, self.vocab_size, self._eos_tokens)

    def _constraint(
        self, params: SamplingParams, calls: ToolRule | None, start: Start | None, token_ids: list[int]
    ) -> "GrammarConstraint":
        from braid.text.constraint import GrammarConstraint  # few requests need llguidance

        grammar = Grammar(params.structured_outputs, calls, self.tokenizer._special)
        return GrammarConstraint(
            self._vocabulary, grammar, start or Dialect().start_after(self.tokenizer.decode(token_ids[-16:]))
        )

    def _read(self, prompt: Prompt) -> tuple[str | None, Any, None, Any]:
        given = {"prompt": prompt} if isinstance(prompt, str) else prompt
        if not isinstance(given, Mapping) or not set() < given.keys() - {"cache_salt"} <= {
            "prompt",
            "prompt_token_ids",
        }:
            raise BraidError('a prompt must be a string, {"prompt": text} or {"prompt_token_ids": [...]}')
        ids = given["prompt_token_ids"] if "prompt_token_ids" in given else self.encode(given["prompt"])
        ids = (
            list(itertools.islice(ids, self.max_model_len))
            if isinstance(ids, Iterable) and not isinstance(ids, Sized)
            else ids
        )
        return given.get("prompt"), ids, None, given.get("cache_salt")

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        self._refuse_huge(check.text("the prompt", text))
        return self.tokenizer.encode(text, add_special_tokens)

    def _refuse_huge(self, text: str) -> None:
        """Encoding takes seconds for a few million characters, so their beginning is tried first."""
        size = max(_HUGE_TEXT, 8 * self.max_model_len)
        if len(text) > size and (count := len(self.tokenizer.encode(text[:size])) - 2) >= self.max_model_len:
            raise ContextLengthError(f"more than {count}", self.max_model_len)

    def check_tokens(self, name: str, tokens: Iterable[Any]) -> list[int]:
        size = self.vocab_size
        if not isinstance(tokens, Iterable):
            raise BraidError(f"token ids must be a list, not {type(tokens).__name__}")
        return [
            token if type(token) is int and 0 <= token < size else check.integer(name, token, 0, size - 1)
            for token in tokens
        ]
