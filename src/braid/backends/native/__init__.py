"""The CPU backend: a forward pass is traced once, and each step replays it in C++ with the GIL released."""

from braid.backends.native.backend import NativeBackend

__all__ = ["NativeBackend"]
