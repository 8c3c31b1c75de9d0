"""A batch on the device, and passes that are replayed as CUDA graphs."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from braid.backends.triton.cache import Cache
from braid.backends.triton.kernels import padded
from braid.core.batch import Batch, Unit

_MAX_GRAPH_ROWS = 512


class Shape(NamedTuple):
    """All that the host knows of a batch while it runs."""

    num_rows: int
    num_logit_rows: int
    num_sequences: int
    num_pages: int
    longest: int  # rows of one sequence

    @classmethod
    def of(cls, batch: Batch) -> "Shape":
        sizes = len(batch.token_ids), len(batch.logit_rows), len(batch.row_starts) - 1, len(batch.pages)
        return cls(*sizes, int(np.diff(batch.row_starts).max(initial=0)))

    def bucket(self) -> "Shape":
        """Ops tell logit rows by their number, so it equals that of all rows only if it did before."""
        num_sequences, longest = padded(self.num_sequences), padded(self.longest)
        num_rows, num_logit_rows = padded(self.num_rows), padded(self.num_logit_rows)
        num_rows *= 2 if num_rows == num_logit_rows and self.num_rows != self.num_logit_rows else 1
        return Shape(num_rows, num_logit_rows, num_sequences, padded(self.num_pages, 256 * num_sequences), longest)


@dataclass(frozen=True)
class DeviceBatch:
    """`Batch`, as int64 views of one buffer, with addresses for pages and slots. Padding rows have the sequence -1,
    and padding sequences have no rows."""

    shape: Shape
    buffer: Tensor
    token_ids: Tensor
    positions: Tensor
    sequences: Tensor
    row_slots: Tensor
    next_saves: Tensor  # the first row from this one on that has a slot
    hidden_sources: Tensor
    hidden_targets: Tensor
    logit_rows: Tensor
    logit_positions: Tensor
    logit_sequences: Tensor
    row_starts: Tensor
    logit_starts: Tensor
    page_starts: Tensor
    source_slots: Tensor
    num_replayed: Tensor
    num_drafts: Tensor
    pages: Tensor
    window_pages: Tensor

    @classmethod
    def empty(cls, shape: Shape, device: torch.device) -> "DeviceBatch":
        sizes = (
            [shape.num_rows] * 7 + [shape.num_logit_rows] * 3 + [shape.num_sequences + 1] * 6 + [shape.num_pages] * 2
        )
        rooms = [size + size % 2 for size in sizes]  # kernels are compiled for addresses that are multiples of 16
        buffer = torch.empty(sum(rooms), dtype=torch.int64, device=device)
        return cls(shape, buffer, *(view[:size] for view, size in zip(buffer.split(rooms), sizes, strict=True)))

    def fill(self, batch: Batch, cache: Cache) -> "DeviceBatch":
        """With one copy."""
        num_rows, num_logit_rows = len(batch.token_ids), len(batch.logit_rows)
        sequences = np.repeat(np.arange(len(batch.row_starts) - 1), np.diff(batch.row_starts))
        saves = np.where(batch.row_slots >= 0, np.arange(len(batch.row_slots)), num_rows)
        given: dict[str, tuple[NDArray[Any], int]] = {  # each with what pads it
            "sequences": (sequences, -1),
            "row_slots": (cache.addresses(Unit.SLOT, batch.row_slots), 0),
            "next_saves": (np.minimum.accumulate(saves[::-1])[::-1], num_rows),
            "hidden_sources": (batch.hidden_sources, -1),
            "hidden_targets": (batch.hidden_targets, -1),
            "logit_positions": (batch.positions[batch.logit_rows], 0),
            "logit_sequences": (sequences[batch.logit_rows], -1),
            "row_starts": (batch.row_starts, num_rows),
            "logit_starts": (np.searchsorted(batch.logit_rows, batch.row_starts), num_logit_rows),
            "source_slots": (cache.addresses(Unit.SLOT, batch.source_slots), 0),
            "pages": (cache.addresses(Unit.PAGE, batch.pages), 0),
            "window_pages": (cache.addresses(Unit.WINDOW_PAGE, batch.window_pages), 0),
        }
        staged = np.zeros(len(self.buffer), np.int64)
        for field in fields(self)[2:]:
            view, (values, padding) = (
                getattr(self, field.name),
                given.get(field.name) or (getattr(batch, field.name), 0),
            )
            own = staged[view.storage_offset() :][: len(view)]
            own[: len(values)], own[len(values) :] = values, padding
        self.buffer.copy_(torch.from_numpy(staged))
        return self


class Steps:
    """Runs a pass. Short steps, which are those of decoding, verifying and drafting, are padded to a few shapes."""

    def __init__(
        self, forward: Callable[[DeviceBatch], Tensor], cache: Cache, device: torch.device, uses_graphs: bool
    ) -> None:
        self._forward, self._cache, self._device, self._uses_graphs = forward, cache, device, uses_graphs
        self._graphs: dict[Shape, tuple[DeviceBatch, Callable[[], Tensor]]] = {}
        self._pool: Any = None

    def __call__(self, batch: Batch) -> Tensor:
        shape = Shape.of(batch)
        is_short = 0 < shape.longest <= 2 + self._cache.spec.max_drafts and shape.num_rows <= _MAX_GRAPH_ROWS
        if not (self._uses_graphs and is_short):
            return self._forward(DeviceBatch.empty(shape, self._device).fill(batch, self._cache))
        if (bucket := shape.bucket()) not in self._graphs:
            inputs = DeviceBatch.empty(bucket, self._device)
            self._graphs[bucket] = inputs, self._capture(inputs)
        inputs, replay = self._graphs[bucket]
        inputs.fill(batch, self._cache)
        out = replay()
        return out[: shape.num_rows if len(out) == bucket.num_rows else shape.num_logit_rows]

    def _capture(self, inputs: DeviceBatch) -> Callable[[], Tensor]:
        forward = self._forward
        if self._device.type != "cuda":
            return lambda: forward(inputs)
        forward(inputs.fill(Batch.empty(), self._cache))  # compiles the kernels, and changes no state
        graph, self._pool = torch.cuda.CUDAGraph(), self._pool or torch.cuda.graph_pool_handle()
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            out = forward(inputs)

        def replay() -> Tensor:
            graph.replay()
            return out

        return replay
