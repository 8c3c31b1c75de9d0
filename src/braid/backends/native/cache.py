"""Places each layer's state in the units of its pool."""

from collections.abc import Sequence
from typing import Any

from braid.batch import Unit
from braid.ops import Conv, KVState, State


def shape_of(kernels: Any, state: State) -> Any:
    if isinstance(state, KVState):
        return kernels.KVShape(state.num_heads, state.key_width, state.value_width, state.window or 0)
    if isinstance(state, Conv):
        return kernels.ConvShape(state.weight.num_rows, state.weight.num_columns)
    return kernels.DeltaShape(state.num_key_heads, state.num_value_heads, state.key_width, state.value_width)


class Cache:
    def __init__(self, kernels: Any, states: Sequence[State], counts: Sequence[int]) -> None:
        sizes, places = dict.fromkeys(Unit, 0), {}
        for state in states:
            shape = shape_of(kernels, state)
            places[state] = shape, sizes[state.unit]
            sizes[state.unit] += shape.num_bytes()
        self.pools = {kind: kernels.Units(counts[kind], size) for kind, size in sizes.items() if size}
        # The arguments by which an op finds its state.
        self.places = {state: (shape, self.pools[state.unit], offset) for state, (shape, offset) in places.items()}
