import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from braid.backends import Setup
from braid.backends.reference.ops import ReferenceOps
from braid.backends.reference.sample import sample_row
from braid.checkpoint import Weight
from braid.core import system
from braid.core.batch import PAGE_TOKENS, Batch, Unit
from braid.core.draw import Draw, Sample
from braid.errors import BraidError
from braid.ops import Conv, Experts, Forward, Hidden, KVState, Mlp, State


def _unit_shape(state: State, max_drafts: int) -> tuple[int, ...]:
    """A slot's log is the whole state after each draft: plain, and large."""
    if isinstance(state, KVState):
        return PAGE_TOKENS, state.num_heads, state.key_width + state.value_width
    if isinstance(state, Hidden):
        return state.depth, state.width
    if isinstance(state, Conv):
        return 1 + max_drafts, state.weight.num_columns - 1, state.weight.num_rows
    return 1 + max_drafts, state.num_value_heads, state.key_width, state.value_width


class ReferenceBackend:
    ops_type: type[ReferenceOps] = ReferenceOps
    default_device = "cpu"

    def __init__(self, setup: Setup) -> None:
        device = self.default_device if setup.device == "auto" else setup.device
        try:
            self.ops = self.ops_type(torch.empty(1, device=device).device, setup.cache.type, setup.peers)
        except (RuntimeError, AssertionError, ImportError) as error:
            raise BraidError(f"the device {device} is not usable: {str(error).splitlines()[0]}") from None
        self.description = f"{type(self).__name__.removesuffix('Backend').lower()} ({device})"
        self._setup, self._cache = setup, setup.cache

    def memory(self) -> system.Memory:
        if (device := self.ops.device).type != "cuda":
            return system.host_memory()
        torch.cuda.empty_cache()  # of an engine that is closed
        return system.Memory(
            str(torch.cuda.get_device_properties(device).uuid), torch.cuda.mem_get_info(device)[0], True
        )

    def keep_on_host(self, weights: Sequence[Weight], mapped: bool | None) -> None:
        if self.ops.device.type != "cpu":
            raise BraidError("cpu_moe needs the triton backend")

    def weight_bytes(self, weight: Weight) -> int:
        return 4 * weight.num_rows * weight.num_columns

    def loaded_bytes(self) -> int:
        return sum(each.nbytes for each in list(self.ops.weights.values()))

    def mappable_bytes(self, weight: Weight) -> int:
        return 0

    def keep_mapped(self, weights: Sequence[Weight]) -> None:
        """It maps none."""

    def unit_bytes(self, state: State) -> int:
        return 4 * math.prod(_unit_shape(state, self._cache.max_drafts))

    def allocate(self, states: Sequence[State], counts: Sequence[int]) -> None:
        for state in states:
            shape = (counts[state.unit], *_unit_shape(state, self._cache.max_drafts))
            self.ops.cache[state] = torch.empty(shape, dtype=torch.float32, device=self.ops.device)
            if isinstance(state, Hidden):
                self.ops.hidden_rows = self.ops.cache[state].new_empty(self._cache.num_hidden_rows, state.width)

    def discard(self, kind: Unit, unit: int) -> None:
        """A tensor cannot give back a part of itself, so here each pool may come to take the whole budget."""

    def compile(self, forward: Forward[Tensor]) -> Callable[[Batch], Tensor]:
        return self._loaded(partial(forward, self.ops))

    def _loaded(self, forward: Callable[[Batch], Tensor]) -> Callable[[Batch], Tensor]:
        def run(batch: Batch) -> Tensor:
            with self._running():
                return forward(batch)

        run(Batch.empty())  # loads the weights
        return run

    def replace_experts(self, experts: Experts, mlps: Sequence[Mlp]) -> None:
        for gone in set(experts.mlps) - set(mlps):
            for layer in (gone.gate, gone.up, gone.down):
                self.ops.weights.pop(layer.weight, None)
        experts.mlps = mlps

    def to_numpy(self, tensor: Tensor) -> NDArray[np.float32]:
        return tensor.cpu().numpy().copy()

    def sample(self, logits: Tensor, draws: list[Draw]) -> list[Sample]:
        with self._running():
            return [sample_row(row, draw) for row, draw in zip(logits.cpu(), draws, strict=True)]

    @contextmanager
    def _running(self) -> Iterator[None]:
        """PyTorch's thread count belongs to the process, so it is put back."""
        before = torch.get_num_threads()
        torch.set_num_threads(self._setup.num_threads)
        try:
            with torch.no_grad(), torch.cuda.device(self.ops.device.index if self.ops.device.type == "cuda" else -1):
                yield
        finally:
            torch.set_num_threads(before)
