"""Runs ops on one backend, from arrays to arrays, and compares the results with the reference backend's."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from braid.backends import Backend, Setup, create_backend
from braid.core.batch import PAGE_TOKENS, Batch, CacheSpec, Rows, Unit
from braid.ops import Ops, State

Array = NDArray[Any]
Results = Iterator[Array]

_POOL_UNITS = 64


def rows_batch(token_ids: Sequence[int], **others: Any) -> Batch:
    """Returns a batch of one sequence, with logits for all of its rows. `others` replace some of its fields."""
    num_rows = len(token_ids)
    num_pages = num_rows // PAGE_TOKENS + 1
    fields: dict[str, Any] = {
        "token_ids": token_ids,
        "positions": range(num_rows),
        "row_starts": [0, num_rows],
        "logit_rows": range(num_rows),
        "pages": range(num_pages),
        "page_starts": [0, num_pages],
    }
    return Batch.of(**fields | others)


class Trial:
    """One backend under test. Every trial has the same random numbers."""

    backend: Backend[Any]  # the one that `start` made last

    def __init__(self, name: str, device: str = "auto", num_threads: int = 2) -> None:
        self._name = name
        self._device = device
        self._num_threads = num_threads
        self.rng = np.random.default_rng(0)

    def normal(self, *shape: int) -> Array:
        return self.rng.normal(size=shape)

    def start(self, states: Sequence[State] = (), cache: CacheSpec = CacheSpec(), peers: Any = None) -> "Trial":
        """Makes a new backend, with a cache for these states."""
        self.backend = create_backend(self._name, Setup(self._device, self._num_threads, cache, peers))
        self.backend.allocate(states, [_POOL_UNITS] * len(Unit))
        return self

    def compile(self, function: Callable[..., Any], *tables: Array) -> Callable[[Batch], Array]:
        """Compiles `function(ops, batch, *tensors)`. Each tensor has the rows of one table that the token ids name."""
        backend = self.backend
        by_name = {f"table {number}": table.astype(np.float32) for number, table in enumerate(tables)}

        def forward(ops: Ops[Any], batch: Batch) -> Any:
            tensors = [ops.input(name, table.shape[1], Rows.TOKENS, batch) for name, table in by_name.items()]
            return function(ops, batch, *tensors)

        compiled = backend.compile(forward)

        def run(batch: Batch) -> Array:
            inputs = {name: table[batch.token_ids] for name, table in by_name.items()}
            return backend.to_numpy(compiled(replace(batch, inputs={**batch.inputs, **inputs})))

        return run

    def run(self, function: Callable[..., Any], *tables: Array) -> Array:
        """Runs `function(ops, batch, *tensors)` once on a new backend, with all rows of the tables."""
        return self.start().compile(function, *tables)(rows_batch(range(len(tables[0]))))


class Case(NamedTuple):
    """Something that gives the same arrays on every backend, but for a tolerance on each row's relative error."""

    run: Callable[[Trial], Results]
    tolerance: float

    def compare(self, results: Iterable[Array], *, backend_name: str, case_name: str) -> None:
        """Raises AssertionError unless a backend's results are the reference backend's."""
        for number, (got, expected) in enumerate(zip(results, self.run(Trial("reference", "cpu")), strict=True)):
            where = f"{backend_name}: result {number} of {case_name}"
            is_finite = np.isfinite(expected)
            if got.shape != expected.shape or not np.array_equal(got[~is_finite], expected[~is_finite]):
                raise AssertionError(f"{where} has the wrong shape, or the wrong infinities")
            got = np.where(is_finite, got, 0).astype(np.float64)
            expected = np.where(is_finite, expected, 0).astype(np.float64)
            errors = np.linalg.norm(got - expected, axis=1) / np.maximum(np.linalg.norm(expected, axis=1), 1e-30)
            is_close = errors <= self.tolerance  # false for NaN too
            if not is_close.all():
                row = int(np.argmin(is_close))
                raise AssertionError(f"{where} is off by {errors[row]:.3g} in row {row}; {self.tolerance:g} is allowed")
