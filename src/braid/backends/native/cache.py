"""Places each layer's state in the units of its pool."""

from collections.abc import Sequence
from typing import Any

from braid.batch import Unit
from braid.ops import Conv, KVState, State


class Cache:
    def __init__(self, kernels: Any, cache_type: str) -> None:
        self._kernels, self.type = kernels, cache_type
        self.pools: dict[Unit, Any] = {}
        self.places: dict[State, tuple[Any, ...]] = {}  # the arguments by which an op finds its state

    def shape_of(self, state: State) -> Any:
        kernels = self._kernels
        if isinstance(state, KVState):
            sizes = (state.num_heads, state.key_width, state.value_width, state.window or 0)
            return kernels.KVShape(*sizes, kernels.CacheType[self.type])
        if isinstance(state, Conv):
            return kernels.ConvShape(state.weight.num_rows, state.weight.num_columns)
        return kernels.DeltaShape(state.num_key_heads, state.num_value_heads, state.key_width, state.value_width)

    def allocate(self, states: Sequence[State], counts: Sequence[int]) -> None:
        sizes, places = dict.fromkeys(Unit, 0), {}
        for state in states:
            shape = self.shape_of(state)
            places[state] = shape, sizes[state.unit]
            sizes[state.unit] += shape.num_bytes()
        self.pools = {kind: self._kernels.Units(counts[kind], size) for kind, size in sizes.items() if size}
        self.places = {state: (shape, self.pools[state.unit], offset) for state, (shape, offset) in places.items()}
