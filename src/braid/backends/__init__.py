"""Backends run a model's ops. Each owns the layout of its weights and of its cache."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from braid import validation as check
from braid.batch import Batch, CacheSpec, Unit
from braid.checkpoint import Weight
from braid.errors import BraidError
from braid.ops import Collectives, Experts, Forward, Mlp, State, Tensor
from braid.sampling import Draw, Sample
from braid.system import Memory

_GROUP = "braid.backends"
_BUILT_IN = {  # with the extra that each needs
    "native": ("braid.backends.native:NativeBackend", ""),
    "reference": ("braid.backends.reference:ReferenceBackend", "[torch]"),
    "triton": ("braid.backends.triton:TritonBackend", "[gpu]"),
}


class Backend(Protocol[Tensor]):
    description: str

    def memory(self) -> Memory:
        """That which holds its weights and its cache."""

    def keep_on_host(self, weights: Sequence[Weight], mapped: bool | None) -> None:
        """These are all of its experts', which are to run on the CPU. `mapped` is the option `mmap_experts`."""

    def weight_bytes(self, weight: Weight) -> int:
        """The memory that the weight will take."""

    def loaded_bytes(self) -> int:
        """Of weights, so far. Another thread asks."""

    def mappable_bytes(self, weight: Weight) -> int:
        """The part of that which `keep_mapped` would save."""

    def keep_mapped(self, weights: Sequence[Weight]) -> None:
        """Leaves those that it can in their files, to be paged in as they are used."""

    def unit_bytes(self, state: State) -> int:
        """The memory that this state will take in each page or slot."""

    def allocate(self, states: Sequence[State], counts: Sequence[int]) -> None:
        """Reserves the cache, with this many of each `Unit`. Comes before `compile`."""

    def discard(self, kind: Unit, unit: int) -> None:
        """The pools share one budget: this unit's memory is about to be counted for another pool."""

    def compile(self, forward: Forward[Tensor]) -> Callable[[Batch], Tensor]:
        """The returned function's result is valid until its next call."""

    def replace_experts(self, experts: Experts, mlps: Sequence[Mlp]) -> None:
        """Between two steps. Reads those that are new, and frees those that are gone."""

    def to_numpy(self, tensor: Tensor) -> NDArray[np.float32]: ...

    def sample(self, logits: Tensor, draws: list[Draw]) -> list[Sample]:
        """One draw for each row."""


@dataclass(frozen=True)
class Setup:
    """What a backend is made from."""

    device: str = "auto"
    num_threads: int = 1
    cache: CacheSpec = CacheSpec()
    peers: Collectives[Any] | None = None  # on PyTorch's tensors
    is_eager: bool = False  # no pass may be captured as a graph


def _has_gpu() -> bool:
    """PyTorch takes seconds to import, so it is asked only where there is a driver."""
    has_driver = any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg")))
    if not (has_driver and find_spec("torch") and find_spec("triton")):
        return False
    import torch

    return torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)


def choose_backend(name: str, device: str) -> tuple[str, str]:
    """Settles "auto" for the name, and for the device of Braid's own backends."""
    if name == "auto":
        name = "triton" if device.startswith("cuda") or (device == "auto" and _has_gpu()) else "native"
    is_gpu = name == "triton" and device == "auto" and os.environ.get("TRITON_INTERPRET") != "1"
    return name, "cuda" if is_gpu else device


def create_backend(name: str, setup: Setup) -> Backend[Any]:
    """Other packages add theirs by the entry point group `braid.backends`."""
    if name in _BUILT_IN:
        point, advice = (
            EntryPoint(name, _BUILT_IN[name][0], _GROUP),
            f": install Braid with its {_BUILT_IN[name][1]} extra",
        )
    else:
        points, advice = entry_points(group=_GROUP), ""
        point = points[check.choice("backend", name, ("auto", *_BUILT_IN, *sorted(points.names)))]
    try:
        kind = point.load()
    except ModuleNotFoundError as error:
        raise BraidError(f"the {name} backend needs {error.name}{advice}") from None
    backend: Backend[Any] = kind(setup)
    return backend
