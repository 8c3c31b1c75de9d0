"""The `speculative_config` option. Its keys are vLLM's, where vLLM has them."""

from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike, fspath
from typing import Any

from braid.core import validation as check
from braid.core.batch import MAX_DRAFTS
from braid.errors import BraidError

_ADAPTIVE_DRAFTS = {"mtp": 3, "eagle3": 4, "ngram": 8}  # the most, when no number is given
_KEYS = (
    "method",
    "num_speculative_tokens",
    "model",
    "revision",
    "prompt_lookup_min",
    "prompt_lookup_max",
    "draft_vocabulary",
    "hidden_after_norm",
)


@dataclass(frozen=True)
class SpeculativeConfig:
    method: str | None = None  # None: what `model` is, or else the checkpoint's own MTP head
    num_speculative_tokens: int | None = None  # None: as many as pay
    model: str | None = None
    revision: str | None = None
    prompt_lookup_min: int = 2
    prompt_lookup_max: int = 5
    draft_vocabulary: float = 0.25  # the share of the output head that a draft reads
    hidden_after_norm: bool | None = None  # None: as the family does

    @property
    def is_optional(self) -> bool:
        """Whether a model with no head just runs without drafts."""
        return not (self.method or self.model or self.num_speculative_tokens)

    @property
    def max_drafts(self) -> int:
        if self.num_speculative_tokens is not None:
            return self.num_speculative_tokens
        return _ADAPTIVE_DRAFTS[self.method] if self.method else 0

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> "SpeculativeConfig":
        values: dict[str, Any] = {}
        for key, value in given.items():
            name = f"speculative_config's {check.choice('the speculative_config key', key, _KEYS)}"
            if value is None:
                continue
            if key == "method":  # vLLM also has a name for each family's MTP
                value = check.choice(name, "mtp" if str(value).endswith("_mtp") else value, tuple(_ADAPTIVE_DRAFTS))
            elif key in ("model", "revision"):
                value = check.text(name, fspath(value) if isinstance(value, PathLike) else value)
            elif key == "draft_vocabulary":
                value = check.number(name, value, 0.01, 1)
            elif key == "hidden_after_norm":
                value = check.flag(name, value)
            else:
                value = check.integer(name, value, 0 if key == "num_speculative_tokens" else 1, MAX_DRAFTS)
            values[key] = value
        shortest = values.setdefault(
            "prompt_lookup_min", min(cls.prompt_lookup_min, values.get("prompt_lookup_max", MAX_DRAFTS))
        )
        if shortest > values.setdefault("prompt_lookup_max", max(cls.prompt_lookup_max, shortest)):
            raise BraidError("speculative_config's prompt_lookup_min is more than its prompt_lookup_max")
        if values.get("method") == "ngram" and "model" in values:
            raise BraidError("speculative_config's method ngram takes no model")
        if values.get("method") == "eagle3" and "model" not in values and values.get("num_speculative_tokens") != 0:
            raise BraidError("speculative_config's method eagle3 needs a model")
        return cls(**values)
