"""Triton kernels. Activations are contiguous float32 rows. Under TRITON_INTERPRET=1 they run on the CPU."""

import math
import os
from collections.abc import Callable
from typing import Any

import triton

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

jit: Callable[[Any], Any] = triton.jit


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    if math.prod(grid):
        kernel[grid](*arguments, **constants)


def padded(size: int, least: int = 1) -> int:
    """A tile's sides are powers of two."""
    return max(1 << max(size - 1, 0).bit_length(), least)
