"""Chooses the extension module for this processor."""

import importlib
import os
from typing import Any

from braid.core import validation as check
from braid.errors import BraidError


def instruction_sets() -> tuple[str, ...]:
    """Returns the instruction sets that this processor can run, best first."""
    try:
        portable = importlib.import_module(f"{__package__}._portable")
    except ModuleNotFoundError:
        raise BraidError("this copy of Braid has no compiled kernels: install it with pip") from None
    return tuple(portable.supported_instruction_sets())


def load_kernels() -> tuple[str, Any]:
    """Returns the best instruction set, or the one that BRAID_ISA names, and its module (see csrc/module.cpp)."""
    supported = instruction_sets()
    name = check.choice("on this processor, BRAID_ISA", os.environ.get("BRAID_ISA") or supported[0], supported)
    return name, importlib.import_module(f"{__package__}._{name}")
