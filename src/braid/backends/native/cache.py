"""Places each layer's state in the units of its pool."""

from collections.abc import Sequence
from typing import Any

from braid.core.batch import CacheSpec, Unit
from braid.ops import Conv, Hidden, KVState, State


class Cache:
    def __init__(self, kernels: Any, spec: CacheSpec) -> None:
        self._kernels, self.spec = kernels, spec
        self.pools: dict[Unit, Any] = {}
        self.places: dict[State, tuple[Any, ...]] = {}  # the arguments by which an op finds its state

    def shape_of(self, state: State) -> Any:
        kernels = self._kernels
        if isinstance(state, KVState):
            sizes = (state.num_heads, state.key_width, state.value_width, state.window or 0, state.first_position)
            return kernels.KVShape(*sizes, kernels.CacheType[self.spec.type])
        if isinstance(state, Conv):
            return kernels.ConvShape(state.weight.num_rows, state.weight.num_columns, self.spec.max_drafts)
        if isinstance(state, Hidden):
            return kernels.HiddenShape(state.width, state.depth)
        return kernels.DeltaShape(
            state.num_key_heads, state.num_value_heads, state.key_width, state.value_width, self.spec.max_drafts
        )

    def allocate(self, states: Sequence[State], counts: Sequence[int]) -> None:
        sizes, places = dict.fromkeys(Unit, 0), {}
        for state in states:
            shape = self.shape_of(state)
            places[state] = shape, sizes[state.unit]
            sizes[state.unit] += shape.num_bytes()
        self.pools = {kind: self._kernels.Units(counts[kind], size) for kind, size in sizes.items() if size}
        self.places = {state: (shape, self.pools[state.unit], offset) for state, (shape, offset) in places.items()}
        for state, (shape, _) in places.items():
            if isinstance(state, Hidden):
                self.places[state] += (self._kernels.Units(self.spec.num_hidden_rows, shape.row_bytes()),)
