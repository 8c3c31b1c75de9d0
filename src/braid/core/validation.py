"""Checks for values that come from users and files.

Each takes the name to use in its error message and the value, and returns the value as a plain Python type. Bounds are
inclusive. True and False are integers to Python, but not to these checks.
"""

import math
import reprlib
from numbers import Integral, Real

from braid.errors import BraidError

_FLOAT32_MAX = 3.4e38


def _refusal(name: str, value: object, expected: str) -> BraidError:
    return BraidError(f"{name} must be {expected}, not {reprlib.repr(value)}")


def _with_bounds(kind: str, low: float, high: float) -> str:
    """Returns words for a kind of number within bounds, such as "an integer of at least 1"."""
    if high < math.inf:
        return f"{kind} from {low} to {high}"
    if low > -math.inf:
        return f"{kind} of at least {low}"
    return kind


def integer(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool) and low <= int(value) <= high:
        return int(value)
    raise _refusal(name, value, _with_bounds("an integer", low, high))


def number(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> float:
    """Checks for a number that is finite even as a float32, which is what the kernels get."""
    # NaN fails the comparison too.
    if isinstance(value, bool) or not isinstance(value, Real) or not abs(value) < _FLOAT32_MAX:  # type: ignore[operator]
        raise _refusal(name, value, _with_bounds("a finite number", low, high))
    if not low <= float(value) <= high:
        raise _refusal(name, value, _with_bounds("a number", low, high))
    return float(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise _refusal(name, value, "true or false")
    return value


def text(name: str, value: object) -> str:
    """Checks for a string that can be encoded as UTF-8."""
    if not isinstance(value, str):
        raise _refusal(name, value, "a string")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise BraidError(f"{name} is not valid Unicode: character {error.start} is a lone surrogate") from None
    return value


def choice(name: str, value: object, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise BraidError(f"{name} {reprlib.repr(value)} is not supported; the choices are {', '.join(choices)}")
    return value
