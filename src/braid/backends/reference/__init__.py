"""Every op in plain float32 PyTorch: the readable definition of the ops, and the oracle of the kernels."""

from braid.backends.reference.backend import ReferenceBackend

__all__ = ["ReferenceBackend"]
