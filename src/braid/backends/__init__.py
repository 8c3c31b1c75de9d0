"""Backends run a model's ops. Each owns the layout of its weights and of its cache."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from braid.checkpoint import Weight
from braid.core import validation as check
from braid.core.batch import Batch, CacheSpec, Unit
from braid.core.draw import Draw, Sample
from braid.core.system import Memory
from braid.errors import BraidError
from braid.ops import Collectives, Experts, Forward, Mlp, State, Tensor

logger = logging.getLogger("braid")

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
    """Whether NVIDIA's driver is loaded, natively or under WSL. PyTorch is not asked: it takes seconds to import."""
    return os.path.exists("/dev/nvidiactl") or os.path.exists("/dev/dxg")


def _can_run_triton() -> bool:
    if not (_has_gpu() and find_spec("torch") and find_spec("triton")):
        return False
    import torch

    return torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)


def choose_backend(name: str, device: str, cpu_moe: bool = False) -> tuple[str, str]:
    """Returns the backend's name and its device, with "auto" settled for Braid's own backends.

    A GPU is used only when an option asks for one, since the Triton backend has not been proven on hardware.
    """
    if name == "auto":
        wants_gpu = device.startswith("cuda") or (cpu_moe and device == "auto" and _can_run_triton())
        name = "triton" if wants_gpu else "native"
    if name == "triton" and device == "auto" and os.environ.get("TRITON_INTERPRET") != "1":
        device = "cuda"
    return name, device


def warn_about_gpu(asked_name: str, name: str, device: str) -> None:
    """Logs one line if a GPU is passed over, or is used. `name` and `device` come from `choose_backend`."""
    if name == "triton" and device.startswith("cuda"):
        logger.warning("the GPU backend is experimental: it has never been checked on a GPU, and may give wrong tokens")
    elif asked_name == "auto" and device == "auto" and _has_gpu():
        logger.warning("a GPU was seen, but Braid runs on the CPU: --device cuda is experimental")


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
