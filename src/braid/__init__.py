"""Braid: an inference engine for hybrid mixture-of-experts language models.

The names in `__all__` are the public interface, with those of `braid.plugins` and `braid.conformance`. Every other
submodule is private, and may change in any release.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from braid.async_llm import AsyncLLM
    from braid.errors import BraidError
    from braid.llm import LLM
    from braid.outputs import CompletionOutput, Logprob, Metric, RequestOutput
    from braid.sampling_params import SamplingParams, StructuredOutputsParams

__all__ = [
    "LLM",
    "AsyncLLM",
    "BraidError",
    "CompletionOutput",
    "Logprob",
    "Metric",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
]


def __getattr__(name: str) -> Any:
    """Nothing is imported before it is used, so that the command is ready for Ctrl-C from its start."""
    for module in ("errors", "outputs", "sampling_params", "llm", "async_llm") if name in __all__ else ():
        if name in (members := vars(importlib.import_module(f"{__name__}.{module}"))):
            return members[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *__all__]
