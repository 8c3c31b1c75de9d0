"""The sampling options of a request."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from braid.core import validation as check
from braid.errors import BraidError

MAX_CHOICES = 4096
ALL_THAT_FITS = -1  # as `truncate_prompt_tokens`

# These cost time in every step, which others share. The server has limits of its own for stops and biases.
_MAX_BAD_WORDS = 2**12
_MAX_BAD_WORDS_CHARACTERS = 2**16  # of all of them together
_MAX_BAD_WORD_CHARACTERS = 2**8
_MAX_ALLOWED_TOKENS = 2**20  # more than any vocabulary has


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """What the answer must be. Exactly one field is given."""

    json: Mapping[str, Any] | str | None = None  # a JSON schema
    json_object: bool | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # Lark or GBNF

    def __post_init__(self) -> None:
        given = [name for name, value in vars(self).items() if value is not None and value is not False]
        if len(given) != 1:
            raise BraidError(f"structured_outputs needs exactly one of {', '.join(vars(self))}")
        (key,) = given
        name = f"structured_outputs.{key}"
        value = getattr(self, key)
        if self.choice is not None:
            _check_choices(name, value)
        elif key == "json_object":
            check.flag(name, value)
        elif not isinstance(self.json, Mapping):
            check.text(name, value)


@dataclass(kw_only=True)
class SamplingParams:
    """How a request's tokens are chosen and when it ends. Names and defaults are vLLM's; see docs/python.md."""

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    structured_outputs: StructuredOutputsParams | None = None  # or a mapping with its fields
    thinking_token_budget: int | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    truncate_prompt_tokens: int | None = None

    def __post_init__(self) -> None:
        """Checks every field, and brings it into one form: plain numbers, and lists for what has several items."""
        self._check_numbers()
        for name in ("ignore_eos", "include_stop_str_in_output", "detokenize", "skip_special_tokens"):
            check.flag(name, getattr(self, name))
        self.structured_outputs = _read_structured_outputs(self.structured_outputs)
        self._check_stops()
        self._check_token_rules()
        self.logit_bias = _read_logit_bias(self.logit_bias)

    def _check_numbers(self) -> None:
        self.n = check.integer("n", self.n, low=1, high=MAX_CHOICES)
        self.temperature = check.number("temperature", self.temperature, low=0, high=1e6)
        self.top_p = check.number("top_p", self.top_p, low=0, high=1)
        self.top_k = check.integer("top_k", self.top_k, low=-1)
        self.min_p = check.number("min_p", self.min_p, low=0, high=1)
        self.presence_penalty = check.number("presence_penalty", self.presence_penalty, low=-2, high=2)
        self.frequency_penalty = check.number("frequency_penalty", self.frequency_penalty, low=-2, high=2)
        self.repetition_penalty = check.number("repetition_penalty", self.repetition_penalty, low=1e-6, high=1e6)
        self.seed = _optional_integer("seed", self.seed, low=-(2**63))
        self.max_tokens = _optional_integer("max_tokens", self.max_tokens, low=1)
        self.logprobs = _optional_integer("logprobs", self.logprobs, low=-1)
        self.prompt_logprobs = _optional_integer("prompt_logprobs", self.prompt_logprobs, low=-1)
        self.thinking_token_budget = _optional_integer("thinking_token_budget", self.thinking_token_budget, low=0)
        self.truncate_prompt_tokens = _optional_integer(
            "truncate_prompt_tokens", self.truncate_prompt_tokens, low=ALL_THAT_FITS
        )
        if self.truncate_prompt_tokens == 0:
            raise BraidError(f"truncate_prompt_tokens must be at least 1, or {ALL_THAT_FITS} for all that fits")
        self.min_tokens = check.integer("min_tokens", self.min_tokens, low=0)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise BraidError(f"min_tokens ({self.min_tokens}) is more than max_tokens ({self.max_tokens})")

    def _check_stops(self) -> None:
        self.stop = _read_strings("stop", "a stop string", self.stop)
        if self.stop and not self.detokenize:
            raise BraidError("stop strings need detokenize=True")
        stop_tokens = _as_list("stop_token_ids", self.stop_token_ids)
        self.stop_token_ids = [_token_id("a stop token id", token) for token in stop_tokens]

    def _check_token_rules(self) -> None:
        if self.allowed_token_ids is not None:
            allowed = _as_bounded_list("allowed_token_ids", self.allowed_token_ids, _MAX_ALLOWED_TOKENS)
            if not allowed:
                raise BraidError("allowed_token_ids must have at least one id")
            self.allowed_token_ids = [_token_id("an id in allowed_token_ids", token) for token in allowed]
        if self.bad_words is not None:
            self.bad_words = _read_strings("bad_words", "a string in bad_words", self.bad_words)
            _check_bad_words(self.bad_words)


def _check_bad_words(words: list[str]) -> None:
    if len(words) > _MAX_BAD_WORDS:
        raise BraidError(f"bad_words may have at most {_MAX_BAD_WORDS} items")
    if sum(map(len, words)) > _MAX_BAD_WORDS_CHARACTERS:
        raise BraidError(f"the strings of bad_words may have at most {_MAX_BAD_WORDS_CHARACTERS} characters together")
    if any(len(word) > _MAX_BAD_WORD_CHARACTERS for word in words):
        raise BraidError(f"a string in bad_words may have at most {_MAX_BAD_WORD_CHARACTERS} characters")


def _optional_integer(name: str, value: object, *, low: int) -> int | None:
    return None if value is None else check.integer(name, value, low)


def _token_id(name: str, value: object) -> int:
    if type(value) is int and value >= 0:  # the usual case, which a list as long as a vocabulary must pass quickly
        return value
    return check.integer(name, value, low=0)


def _as_list(name: str, values: object) -> list[object]:
    """Returns the items of any iterable, and none for None."""
    if values is None:
        return []
    if not isinstance(values, Iterable):
        raise BraidError(f"{name} must be a list, not {type(values).__name__}")
    return list(values)


def _as_bounded_list(name: str, values: object, limit: int) -> list[object]:
    """Returns the items of an iterable that has at most `limit`, and none for None."""
    if isinstance(values, Iterable):
        values = itertools.islice(values, limit + 1)
    items = _as_list(name, values)
    if len(items) > limit:
        raise BraidError(f"{name} may have at most {limit} items")
    return items


def _read_strings(name: str, item_name: str, value: object) -> list[str]:
    """Returns one string, or several, as a checked list."""
    items = [value] if isinstance(value, str) else _as_list(name, value)
    strings = [check.text(item_name, item) for item in items]
    if "" in strings:
        raise BraidError(f"{item_name} must not be empty")
    return strings


def _check_choices(name: str, value: object) -> None:
    """Checks for one or more strings. A lone string is refused, although it can be iterated."""
    choices = [] if isinstance(value, str) else _as_list(name, value)
    if not choices:
        raise BraidError(f"{name} must be a list of strings, with at least one")
    for choice in choices:
        check.text(name, choice)


def _read_structured_outputs(value: object) -> StructuredOutputsParams | None:
    """Returns the value as a `StructuredOutputsParams`, which may also be given as a mapping of its fields."""
    if value is None or isinstance(value, StructuredOutputsParams):
        return value
    if not isinstance(value, Mapping):
        raise BraidError("structured_outputs must be a StructuredOutputsParams")
    keys = tuple(field.name for field in fields(StructuredOutputsParams))
    for key in value:
        check.choice("the structured_outputs key", key, keys)
    return StructuredOutputsParams(**value)


def _read_logit_bias(value: object) -> dict[int, float] | None:
    """Returns a checked copy of the biases."""
    if value is None:
        return None
    if not isinstance(value, Mapping):
        raise BraidError("logit_bias must map token ids to numbers")
    return {
        _token_id("a logit_bias token id", token): check.number("a logit_bias value", bias)
        for token, bias in value.items()
    }
