"""Runs ops on one backend, from arrays to arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from braid.backends import Backend, Setup, create_backend
from braid.conformance.weights import floats
from braid.core.batch import Batch, CacheSpec
from braid.ops import State

Array = NDArray[Any]


def rows_batch(token_ids: Sequence[int]) -> Batch:
    """One sequence, with logits for all of its rows."""
    rows, pages = list(range(len(token_ids))), list(range(len(token_ids) // 32 + 1))
    return Batch.of(list(token_ids), rows, [0, len(rows)], pages, [0, len(pages)], rows)


class Trial:
    """Each backend gets the same random numbers."""

    backend: Backend[Any]

    def __init__(self, name: str, device: str = "auto", num_threads: int = 2) -> None:
        self._name, self._device, self._num_threads = name, device, num_threads
        self.rng = np.random.default_rng(0)

    def normal(self, *shape: int) -> Array:
        return self.rng.normal(size=shape)

    def start(self, states: Sequence[State] = (), cache: CacheSpec = CacheSpec(), peers: Any = None) -> "Trial":
        """A new backend, with 64 units in each pool."""
        self.backend = create_backend(self._name, Setup(self._device, self._num_threads, cache, peers))
        self.backend.allocate(states, [64] * 3)
        return self

    def compile(self, function: Callable[..., Any], *inputs: Array) -> Callable[[Batch], Array]:
        """function(ops, batch, *tensors), where a token stands for that row of each input."""
        tables, backend = [floats(each) for each in inputs], self.backend
        forward = backend.compile(
            lambda ops, batch: function(ops, batch, *(ops.embed(table, batch, 1.0) for table in tables))
        )
        return lambda batch: backend.to_numpy(forward(batch))

    def run(self, function: Callable[..., Any], *inputs: Array) -> Array:
        return self.start().compile(function, *inputs)(rows_batch(range(len(inputs[0]))))
