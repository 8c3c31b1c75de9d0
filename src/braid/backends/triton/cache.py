"""The cache on a device. The pools share one budget, so each unit is an allocation of its own, made at its first use,
and kernels get addresses in the place of numbers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from braid.backends.triton.kernels import IS_INTERPRETED, padded
from braid.core.batch import PAGE_TOKENS, CacheSpec, Ints, Unit
from braid.ops import Conv, DeltaRule, Hidden, KVState, State

DELTA_COLUMNS = 128 if IS_INTERPRETED else 32  # of a head's state, that one program takes


@dataclass(frozen=True)
class KVShape:
    num_heads: int
    key_width: int
    value_width: int
    window: int
    first_position: int
    type: str


@dataclass(frozen=True)
class DeltaShape:
    num_key_heads: int
    num_value_heads: int
    key_width: int
    value_width: int
    tiled: bool
    max_drafts: int


class Cache:
    def __init__(self, spec: CacheSpec, device: torch.device) -> None:
        self.spec, self._device = spec, device
        self.offsets: dict[State, int] = {}
        self._sizes = dict.fromkeys(Unit, 0)
        self._units: dict[tuple[Unit, int], torch.Tensor] = {}
        self._addresses = {kind: np.zeros(1, np.int64) for kind in Unit}  # the last stays 0, for the number -1

    def kv_shape(self, state: KVState) -> KVShape:
        widths = state.key_width, state.value_width
        return KVShape(state.num_heads, *widths, state.window or 2**30, state.first_position, self.spec.type)

    def delta_shape(self, rule: DeltaRule) -> DeltaShape:
        heads = rule.num_key_heads, rule.num_value_heads
        return DeltaShape(*heads, rule.key_width, rule.value_width, rule.tiled, self.spec.max_drafts)

    def unit_bytes(self, state: State) -> int:
        """The kernels describe the layouts."""
        max_drafts = self.spec.max_drafts
        if isinstance(state, KVState):
            width = state.key_width + state.value_width
            size = state.num_heads * PAGE_TOKENS * {"auto": 2 * width, "fp8": width, "int8": width + 4}[self.spec.type]
        elif isinstance(state, Conv):
            size = 4 * state.weight.num_rows * (state.weight.num_columns - 1 + max_drafts)
        elif isinstance(state, Hidden):
            size = 4 * state.depth * state.width
        else:
            keys, columns = delta_block(state)
            num_blocks = state.num_value_heads * -(-state.value_width // columns)
            size = 4 * num_blocks * (keys * columns + max_drafts * (keys + columns + 1))
        return size + -size % 16

    def allocate(self, states: Sequence[State], counts: Sequence[int]) -> None:
        for state in states:
            self.offsets[state] = self._sizes[state.unit]
            self._sizes[state.unit] += self.unit_bytes(state)
            if isinstance(state, Hidden):
                shape = self.spec.num_hidden_rows, state.width
                self.hidden_rows = torch.empty(shape, dtype=torch.float32, device=self._device)
        self._addresses = {kind: np.zeros(counts[kind] + 1, np.int64) for kind in Unit}

    def addresses(self, kind: Unit, numbers: Ints) -> NDArray[np.int64]:
        if not self._sizes[kind]:
            return np.zeros(len(numbers), np.int64)
        table = self._addresses[kind]
        for number in set(numbers[(table[numbers] == 0) & (numbers >= 0)].tolist()):
            self._units[kind, number] = torch.empty(self._sizes[kind], dtype=torch.uint8, device=self._device)
            table[number] = self._units[kind, number].data_ptr()
        return table[numbers]

    def discard(self, kind: Unit, number: int) -> None:
        if self._units.pop((kind, number), None) is not None:
            self._addresses[kind][number] = 0


def delta_block(rule: DeltaRule) -> tuple[int, int]:
    return padded(rule.key_width, 16), min(padded(rule.value_width, 16), DELTA_COLUMNS)
