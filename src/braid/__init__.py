"""Braid: an inference engine for hybrid mixture-of-experts language models.

The names in `__all__` are the public interface. Every submodule is private, and may change in any release.
"""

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
