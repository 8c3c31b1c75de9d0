"""The sampling options of a request."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from braid.core import validation as check
from braid.errors import BraidError

MAX_CHOICES = 4096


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
        """Checks every field, and brings it into one form: plain numbers, and lists for `stop` and `stop_token_ids`."""
        self._check_numbers()
        for name in ("ignore_eos", "include_stop_str_in_output", "detokenize", "skip_special_tokens"):
            check.flag(name, getattr(self, name))
        self.structured_outputs = _read_structured_outputs(self.structured_outputs)
        self._check_stops()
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
        self.min_tokens = check.integer("min_tokens", self.min_tokens, low=0)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise BraidError(f"min_tokens ({self.min_tokens}) is more than max_tokens ({self.max_tokens})")

    def _check_stops(self) -> None:
        stops = [self.stop] if isinstance(self.stop, str) else _as_list("stop", self.stop)
        self.stop = [check.text("a stop string", stop) for stop in stops]
        if "" in self.stop:
            raise BraidError("a stop string must not be empty")
        if self.stop and not self.detokenize:
            raise BraidError("stop strings need detokenize=True")
        stop_tokens = _as_list("stop_token_ids", self.stop_token_ids)
        self.stop_token_ids = [check.integer("a stop token id", token, low=0) for token in stop_tokens]


def _optional_integer(name: str, value: object, *, low: int) -> int | None:
    return None if value is None else check.integer(name, value, low)


def _as_list(name: str, values: object) -> list[object]:
    """Returns the items of any iterable, and none for None."""
    if values is None:
        return []
    if not isinstance(values, Iterable):
        raise BraidError(f"{name} must be a list, not {type(values).__name__}")
    return list(values)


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
        check.integer("a logit_bias token id", token, low=0): check.number("a logit_bias value", bias)
        for token, bias in value.items()
    }
