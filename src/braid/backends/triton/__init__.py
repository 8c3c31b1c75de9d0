"""The GPU backend: Triton kernels for the hot ops, and CUDA graphs for decoding."""

from braid.backends.triton.backend import TritonBackend

__all__ = ["TritonBackend"]
