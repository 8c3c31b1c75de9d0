"""Checks for values that come from users and files. Each returns the value as a plain Python type."""

import math
import reprlib
from numbers import Integral, Real

from braid.errors import BraidError

_FLOAT32_MAX = 3.4e38


def _refuse(name: str, value: object, kind: str, low: float = -math.inf, high: float = math.inf) -> BraidError:
    bounds = f" from {low} to {high}" if high < math.inf else f" of at least {low}" if low > -math.inf else ""
    return BraidError(f"{name} must be {kind}{bounds}, not {reprlib.repr(value)}")


def integer(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise _refuse(name, value, "an integer", low, high)
    return int(value)


def number(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not abs(value) < _FLOAT32_MAX:  # type: ignore[operator]
        raise _refuse(name, value, "a finite number", low, high)
    if not low <= float(value) <= high:
        raise _refuse(name, value, "a number", low, high)
    return float(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise _refuse(name, value, "true or false")
    return value


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise _refuse(name, value, "a string")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise BraidError(f"{name} is not valid Unicode: character {error.start} is a lone surrogate") from None
    return value


def choice(name: str, value: object, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise BraidError(f"{name} {reprlib.repr(value)} is not supported; the choices are {', '.join(choices)}")
    return value
