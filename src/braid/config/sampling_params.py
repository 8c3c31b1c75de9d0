"""The sampling options of a request."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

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
        name, value = f"structured_outputs.{given[0]}", getattr(self, given[0])
        if self.choice is not None:
            if isinstance(value, str) or not [check.text(name, each) for each in _listed(name, value)]:
                raise BraidError(f"{name} must be a list of strings, with at least one")
        elif self.json_object is not None and value is self.json_object:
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

    def __post_init__(self) -> None:
        self.n = check.integer("n", self.n, 1, MAX_CHOICES)
        self.temperature = check.number("temperature", self.temperature, 0, 1e6)
        self.top_p = check.number("top_p", self.top_p, 1e-30, 1)
        self.top_k = check.integer("top_k", self.top_k, -1)
        self.min_p = check.number("min_p", self.min_p, 0, 1)
        self.presence_penalty = check.number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = check.number("frequency_penalty", self.frequency_penalty, -2, 2)
        self.repetition_penalty = check.number("repetition_penalty", self.repetition_penalty, 1e-6, 1e6)
        for name, low in (("seed", -(2**63)), ("max_tokens", 1), ("logprobs", -1), ("prompt_logprobs", -1)):
            if (value := getattr(self, name)) is not None:
                setattr(self, name, check.integer(name, value, low))
        self.min_tokens = check.integer("min_tokens", self.min_tokens, 0)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise BraidError(f"min_tokens ({self.min_tokens}) is more than max_tokens ({self.max_tokens})")
        for name in ("ignore_eos", "include_stop_str_in_output", "detokenize", "skip_special_tokens"):
            check.flag(name, getattr(self, name))
        if isinstance(fields := cast(object, self.structured_outputs), Mapping):
            for name in fields:
                check.choice("the structured_outputs key", name, tuple(StructuredOutputsParams.__annotations__))
            self.structured_outputs = StructuredOutputsParams(**fields)
        elif not isinstance(fields, StructuredOutputsParams | None):
            raise BraidError("structured_outputs must be a StructuredOutputsParams")

        stops = [self.stop] if isinstance(self.stop, str) else _listed("stop", self.stop)
        self.stop = [check.text("a stop string", stop) for stop in stops]
        if "" in self.stop:
            raise BraidError("a stop string must not be empty")
        if self.stop and not self.detokenize:
            raise BraidError("stop strings need detokenize=True")
        self.stop_token_ids = [
            check.integer("a stop token id", token, 0) for token in _listed("stop_token_ids", self.stop_token_ids)
        ]
        if self.logit_bias is not None:
            if not isinstance(self.logit_bias, Mapping):
                raise BraidError("logit_bias must map token ids to numbers")
            self.logit_bias = {
                check.integer("a logit_bias token id", token, 0): check.number("a logit_bias value", bias)
                for token, bias in self.logit_bias.items()
            }


def _listed(name: str, values: Iterable[object] | None) -> list[object]:
    if values is not None and not isinstance(values, Iterable):
        raise BraidError(f"{name} must be a list, not {type(values).__name__}")
    return [] if values is None else list(values)
