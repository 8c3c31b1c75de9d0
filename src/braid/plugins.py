"""What another package needs to add a backend: see docs/architecture.md. This module is public, and needs PyTorch."""

from braid.backends.reference import ReferenceBackend
from braid.backends.reference.ops import ReferenceOps

__all__ = ["ReferenceBackend", "ReferenceOps"]
