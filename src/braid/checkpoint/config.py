"""Checked reads of a config. Nothing reaches a model without a type and a range."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from braid.checkpoint.files import UNFINISHED, read_text
from braid.core import validation as check
from braid.errors import BraidError

MAX_SIZE = 2**24  # of any dimension or count


@dataclass(frozen=True)
class Config:
    """A key that is null counts as absent, and one with no default is required."""

    values: Mapping[str, Any]
    source: str

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def _read(self, key: str, default: object) -> tuple[str, Any]:
        if key not in self and default is None:
            raise BraidError(f"{self.source} has no {key}")
        return f"{self.source}: {key}", self.values[key] if key in self else default

    def integer(self, key: str, default: int | None = None, low: int = 1, high: int = MAX_SIZE) -> int:
        return check.integer(*self._read(key, default), low, high)

    def number(self, key: str, default: float | None = None, low: float = 1e-30) -> float:
        return check.number(*self._read(key, default), low)

    def flag(self, key: str, default: bool) -> bool:
        return check.flag(*self._read(key, default))

    def text(self, key: str, default: str | None = None) -> str:
        return check.text(*self._read(key, default))

    def choice(self, key: str, choices: tuple[str, ...], default: str | None = None) -> str:
        return check.choice(*self._read(key, default), choices)

    def items(self, key: str, kind: type, length: int | None = None) -> list[Any]:
        name, values = self._read(key, None)
        if not isinstance(values, list) or not all(isinstance(value, kind) for value in values):
            raise BraidError(f"{name} must be a list of {kind.__name__} values")
        if length is not None and len(values) != length:
            raise BraidError(f"{name} has {len(values)} entries instead of {length}")
        return values

    def section(self, key: str) -> "Config":
        name, values = self._read(key, {})
        if not isinstance(values, Mapping):
            raise BraidError(f"{name} must be an object")
        return Config(values, name)

    def overridden(self, changes: Mapping[str, Any]) -> "Config":
        """Objects are merged key by key."""
        values = dict(self.values)
        if "sliding_window" in changes:  # or MiMo's other spelling would outrank it
            values.pop("sliding_window_size", None)
        for key, change in changes.items():
            merges = isinstance(change, Mapping) and isinstance(values.get(key), Mapping)
            values[key] = self.section(key).overridden(change).values if merges else change
        return Config(values, self.source)

    def with_defaults(self, /, **defaults: Any) -> "Config":
        layers = (*defaults.items(), *self.values.items())
        return Config({key: value for key, value in layers if value is not None}, self.source)


def read_config(path: Path, optional: bool = False) -> Config:
    if optional and not os.path.lexists(path):
        return Config({}, str(path))
    if not (text := read_text(path)):
        raise BraidError(f"{path} is empty ({UNFINISHED})")
    try:
        values = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BraidError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise BraidError(f"{path} must hold a JSON object")
    return Config(values, str(path))
