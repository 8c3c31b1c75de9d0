"""The cache on a device. The pools share one budget, so each unit is an allocation of its own, made at its first use,
and kernels get addresses in the place of numbers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from braid.backends.triton.kernels import IS_INTERPRETED, padded
from braid.core.arithmetic import ceil_div, round_up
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
    cache_type: str  # not `type`, which Triton's compiler would take for the constant's own type


@dataclass(frozen=True)
class DeltaShape:
    num_key_heads: int
    num_value_heads: int
    key_width: int
    value_width: int
    tiled: bool
    max_drafts: int


def _kv_bytes(state: KVState, spec: CacheSpec) -> int:
    width = state.key_width + state.value_width
    bytes_per_token = {"auto": 2 * width, "fp8": width, "int8": width + 4}[spec.type]
    return state.num_heads * PAGE_TOKENS * bytes_per_token


def _conv_bytes(conv: Conv, spec: CacheSpec) -> int:
    return 4 * conv.weight.num_rows * (conv.weight.num_columns - 1 + spec.max_drafts)


def _delta_bytes(rule: DeltaRule, spec: CacheSpec) -> int:
    keys, columns = delta_block(rule)
    num_blocks = rule.num_value_heads * ceil_div(rule.value_width, columns)
    return 4 * num_blocks * (keys * columns + spec.max_drafts * (keys + columns + 1))


def _hidden_bytes(state: Hidden, spec: CacheSpec) -> int:
    return 4 * state.depth * state.width


# The kinds of state that have kernels here, whose files describe the layouts. Any other kind is stored plainly, for the
# reference op.
_UNIT_BYTES: dict[str, Callable[[Any, CacheSpec], int]] = {
    KVState.kind: _kv_bytes,
    Conv.kind: _conv_bytes,
    DeltaRule.kind: _delta_bytes,
    Hidden.kind: _hidden_bytes,
}


def has_layout(state: State) -> bool:
    return state.kind in _UNIT_BYTES


class Cache:
    def __init__(self, spec: CacheSpec, device: torch.device) -> None:
        self.spec, self._device = spec, device
        self.offsets: dict[State, int] = {}
        self._sizes = dict.fromkeys(Unit, 0)
        self._units: dict[tuple[Unit, int], torch.Tensor] = {}
        self._addresses = {kind: np.zeros(1, np.int64) for kind in Unit}  # the last stays 0, for the number -1

    def kv_shape(self, state: KVState) -> KVShape:
        return replace(KVShape(**state.dimensions(self.spec)), window=state.window or 2**30)

    def delta_shape(self, rule: DeltaRule) -> DeltaShape:
        return DeltaShape(**rule.dimensions(self.spec), tiled=rule.tiled)

    def unit_bytes(self, state: State) -> int:
        return round_up(_UNIT_BYTES[state.kind](state, self.spec), 16)

    def allocate(self, states: Sequence[State], counts: Sequence[int]) -> None:
        for state in states:
            self.offsets[state] = self._sizes[state.unit]
            self._sizes[state.unit] += self.unit_bytes(state)
            if state.stored_row_width:
                shape = self.spec.num_hidden_rows, state.stored_row_width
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
