"""Backends run a model's ops. Each owns the layout of its weights and of its cache."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from braid.batch import Batch, CacheSpec, Unit
from braid.checkpoint import Weight
from braid.errors import BraidError
from braid.ops import Collectives, Experts, Forward, Mlp, State, Tensor
from braid.sampling import Draw, Sample


class Backend(Protocol[Tensor]):
    description: str

    def weight_bytes(self, weight: Weight) -> int:
        """The memory that the weight will take."""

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

    def sample(self, logits: Tensor, draws: list[Draw]) -> list[Sample]:
        """One draw for each row."""


def create_backend(
    name: str, device: str, num_threads: int, cache: CacheSpec = CacheSpec(), peers: Collectives[Any] | None = None
) -> Backend[Any]:
    """The collectives of `peers` take PyTorch's tensors."""
    if name == "native":
        if device not in ("cpu", "auto"):
            raise BraidError(f"the native backend runs on the cpu, not on {device}; try backend='reference'")
        from braid.backends.native import NativeBackend

        return NativeBackend(num_threads, cache, peers)
    try:
        from braid.backends.reference import ReferenceBackend
    except ModuleNotFoundError as error:
        raise BraidError(f"the {name} backend needs {error.name}: install Braid with its [torch] extra") from None
    return ReferenceBackend("cpu" if device == "auto" else device, num_threads, cache, peers)
