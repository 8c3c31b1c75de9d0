"""A batch on the device, and passes that are replayed as CUDA graphs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from braid.backends.triton.cache import Cache
from braid.backends.triton.kernels import ALIGNMENT_BYTES, padded
from braid.core.arithmetic import round_up
from braid.core.batch import Batch, CacheSpec, Rows, Unit

_MAX_GRAPH_ROWS = 512
_LEAST_GRAPH_PAGES = 256  # for each sequence, so that short contexts share one graph


def max_decoding_rows(spec: CacheSpec) -> int:
    """Returns the most rows that a sequence has in a step of decoding, verifying or drafting."""
    return 1 + spec.max_drafts + 1  # its own token, its drafts, and one to spare


class Shape(NamedTuple):
    """All that the host knows of a batch while it runs."""

    num_rows: int
    num_logit_rows: int
    num_embedded_rows: int
    num_sequences: int
    num_pages: int
    longest: int  # the rows of the sequence that has most

    @classmethod
    def of(cls, batch: Batch) -> "Shape":
        return cls(
            num_rows=len(batch.token_ids),
            num_logit_rows=len(batch.logit_rows),
            num_embedded_rows=len(batch.embedded_rows),
            num_sequences=len(batch.row_starts) - 1,
            num_pages=len(batch.pages),
            longest=int(np.diff(batch.row_starts).max(initial=0)),
        )

    def bucket(self) -> "Shape":
        """Returns the shape that a graph pads this one to. A step with embedded rows is never padded."""
        num_sequences = padded(self.num_sequences)
        return Shape(
            num_rows=padded(self.num_rows),
            num_logit_rows=padded(self.num_logit_rows),
            num_embedded_rows=0,
            num_sequences=num_sequences,
            num_pages=padded(self.num_pages, _LEAST_GRAPH_PAGES * num_sequences),
            longest=padded(self.longest),
        )

    def count(self, rows: Rows) -> int:
        """Returns the number of rows in a row space that the batch defines."""
        counts = {Rows.TOKENS: self.num_rows, Rows.LOGITS: self.num_logit_rows, Rows.EMBEDDED: self.num_embedded_rows}
        return counts[rows]


class _Column(NamedTuple):
    """One array of a `DeviceBatch`, while it is still on the host."""

    values: NDArray[Any]
    length: int  # with its padding
    padding: int = 0


def _columns(batch: Batch, shape: Shape, cache: Cache) -> dict[str, _Column]:
    """Returns the arrays of a `DeviceBatch` by name, with their lengths in a batch of this shape."""
    num_rows = len(batch.token_ids)
    sequences = np.repeat(np.arange(len(batch.row_starts) - 1), np.diff(batch.row_starts))
    saving_rows = np.where(batch.row_slots >= 0, np.arange(len(batch.row_slots)), num_rows)
    next_saves = np.minimum.accumulate(saving_rows[::-1])[::-1]
    logit_starts = np.searchsorted(batch.logit_rows, batch.row_starts)
    rows = shape.num_rows
    logit_rows = shape.num_logit_rows
    bounds = shape.num_sequences + 1
    return {
        "token_ids": _Column(batch.token_ids, rows),
        "positions": _Column(batch.positions, rows),
        "rope_positions": _Column(batch.turned_positions(), rows),
        "sequences": _Column(sequences, rows, padding=-1),
        "row_slots": _Column(cache.addresses(Unit.SLOT, batch.row_slots), rows),
        "next_saves": _Column(next_saves, rows, padding=num_rows),
        "hidden_sources": _Column(batch.hidden_sources, rows, padding=-1),
        "hidden_targets": _Column(batch.hidden_targets, rows, padding=-1),
        "embedded_rows": _Column(batch.embedded_rows, shape.num_embedded_rows),
        "logit_rows": _Column(batch.logit_rows, logit_rows),
        "logit_positions": _Column(batch.positions[batch.logit_rows], logit_rows),
        "logit_rope_positions": _Column(batch.turned_positions()[batch.logit_rows], logit_rows),
        "logit_sequences": _Column(sequences[batch.logit_rows], logit_rows, padding=-1),
        "row_starts": _Column(batch.row_starts, bounds, padding=num_rows),
        "logit_starts": _Column(logit_starts, bounds, padding=len(batch.logit_rows)),
        "page_starts": _Column(batch.page_starts, bounds),
        "source_slots": _Column(cache.addresses(Unit.SLOT, batch.source_slots), bounds),
        "num_replayed": _Column(batch.num_replayed, bounds),
        "num_drafts": _Column(batch.num_drafts, bounds),
        "pages": _Column(cache.addresses(Unit.PAGE, batch.pages), shape.num_pages),
        "window_pages": _Column(cache.addresses(Unit.WINDOW_PAGE, batch.window_pages), shape.num_pages),
    }


class DeviceBatch:
    """A `Batch` as int64 views of one buffer, with addresses in the place of pages and slots.

    Padding rows have the sequence -1, and padding sequences have no rows.
    """

    token_ids: Tensor
    positions: Tensor
    rope_positions: Tensor
    sequences: Tensor  # of each row
    row_slots: Tensor
    next_saves: Tensor  # the first row from this one on that has a slot
    hidden_sources: Tensor
    hidden_targets: Tensor
    embedded_rows: Tensor
    logit_rows: Tensor
    logit_positions: Tensor  # these three are those of the logit rows
    logit_rope_positions: Tensor
    logit_sequences: Tensor
    row_starts: Tensor
    logit_starts: Tensor  # as `row_starts`, among the logit rows
    page_starts: Tensor
    source_slots: Tensor
    num_replayed: Tensor
    num_drafts: Tensor
    pages: Tensor
    window_pages: Tensor

    def __init__(self, batch: Batch, shape: Shape, cache: Cache, device: torch.device) -> None:
        self.shape = shape
        self._cache = cache
        self._inputs: dict[str, Tensor] = {}
        columns = _columns(batch, shape, cache)
        rooms = [round_up(column.length, ALIGNMENT_BYTES // torch.int64.itemsize) for column in columns.values()]
        self._buffer = torch.empty(sum(rooms), dtype=torch.int64, device=device)
        for (name, column), view in zip(columns.items(), self._buffer.split(rooms), strict=True):
            setattr(self, name, view[: column.length])
        self._upload(columns)

    def fill(self, batch: Batch) -> None:
        """Takes the contents of another batch that fits the shape. All tensors stay where they are."""
        self._upload(_columns(batch, self.shape, self._cache))
        for name in self._inputs:
            self._upload_input(name, batch)

    def input(self, name: str, width: int, rows: Rows, batch: Batch) -> Tensor:
        """Returns one of the batch's named inputs, padded as its rows are. From then on, `fill` renews it too."""
        if name not in self._inputs:
            count = len(batch.inputs.get(name, ())) if rows is Rows.OTHER else self.shape.count(rows)
            self._inputs[name] = torch.zeros(count, width, dtype=torch.float32, device=self._buffer.device)
            self._upload_input(name, batch)
        return self._inputs[name]

    def _upload(self, columns: dict[str, _Column]) -> None:
        """Sends all arrays to the device in one copy."""
        staged = np.zeros(len(self._buffer), np.int64)
        for name, column in columns.items():
            start = getattr(self, name).storage_offset()
            staged[start : start + column.length] = column.padding
            staged[start : start + len(column.values)] = column.values
        self._buffer.copy_(torch.from_numpy(staged))

    def _upload_input(self, name: str, batch: Batch) -> None:
        if name in batch.inputs:
            values = torch.tensor(batch.inputs[name])
            self._inputs[name][: len(values)].copy_(values)


class Steps:
    """Runs a pass. Short steps, which are those of decoding, verifying and drafting, are padded to a few shapes."""

    def __init__(self, forward: Callable[[Batch, DeviceBatch], Tensor], cache: Cache, device: torch.device) -> None:
        self._forward = forward
        self._cache = cache
        self._device = device
        self._graphs: dict[Shape, tuple[DeviceBatch, Callable[[], Tensor]]] = {}
        self._memory_pool: Any = None
        self.graph_rows: Rows | None = None  # the rows of the pass's result, once it is known that it can be captured

    def __call__(self, batch: Batch) -> Tensor:
        shape = Shape.of(batch)
        if self.graph_rows is None or not self._is_short(shape):
            return self._forward(batch, DeviceBatch(batch, shape, self._cache, self._device))
        bucket = shape.bucket()
        if bucket not in self._graphs:
            on_device = DeviceBatch(Batch.empty(), bucket, self._cache, self._device)
            self._graphs[bucket] = (on_device, self._capture(on_device))
        on_device, replay = self._graphs[bucket]
        on_device.fill(batch)
        return replay()[: shape.count(self.graph_rows)]

    def _is_short(self, shape: Shape) -> bool:
        """Returns whether a step of this shape is padded and replayed."""
        is_decoding = 0 < shape.longest <= max_decoding_rows(self._cache.spec)
        return is_decoding and shape.num_rows <= _MAX_GRAPH_ROWS and not shape.num_embedded_rows

    def _capture(self, on_device: DeviceBatch) -> Callable[[], Tensor]:
        """Returns a function that runs the pass on whatever `on_device` holds at the time. It must start empty."""
        forward = self._forward
        nothing = Batch.empty()
        forward(nothing, on_device)  # compiles the kernels and makes the inputs' tensors, and changes no state
        if self._device.type != "cuda":
            return lambda: forward(nothing, on_device)
        graph = torch.cuda.CUDAGraph()
        self._memory_pool = self._memory_pool or torch.cuda.graph_pool_handle()
        with torch.cuda.graph(graph, self._memory_pool, capture_error_mode="thread_local"):
            out = forward(nothing, on_device)

        def replay() -> Tensor:
            graph.replay()
            return out

        return replay
