"""A tensor that stays in its file until some of its rows are read."""

import math
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from braid.checkpoint.formats import F32, Bytes, Floats, Format
from braid.errors import BraidError


@dataclass(frozen=True, eq=False)
class Weight:
    """The last axis is a row; all the others together count rows."""

    name: str  # as stored
    format: Format
    shape: tuple[int, ...]
    read: Callable[[int, int], Bytes]  # rows start:stop, as [stop - start, row_bytes]

    @property
    def num_rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def num_columns(self) -> int:
        return math.prod(self.shape[-1:])

    @property
    def row_bytes(self) -> int:
        return self.format.num_bytes(self.num_columns)

    @property
    def num_bytes(self) -> int:
        return self.num_rows * self.row_bytes

    def to_floats(self) -> Floats:
        return self.format.decode(self.read(0, self.num_rows)).reshape(self.shape)

    def slice_rows(self, rows: range) -> "Weight":
        def read(start: int, stop: int) -> Bytes:
            return self.read(rows.start + start, rows.start + stop)

        return replace(self, shape=(len(rows), self.num_columns), read=read)

    def reorder(self, order: NDArray[np.integer]) -> "Weight":
        """The rows of a matrix, or the numbers of a vector, that `order` lists."""
        if len(self.shape) == 1:
            return self.map(lambda values: values[order], (len(order),))

        def read(start: int, stop: int) -> Bytes:
            wanted = order[start:stop]
            first = int(wanted.min())
            return self.read(first, int(wanted.max()) + 1)[wanted - first]

        return replace(self, shape=(len(order), self.num_columns), read=read)

    def map(self, function: Callable[[Floats], Floats], shape: tuple[int, ...] | None = None) -> "Weight":
        """A float32 weight that is computed from this one. For small tensors."""
        shape = self.shape if shape is None else shape

        def read(start: int, stop: int) -> Bytes:
            rows = function(self.to_floats()).reshape(-1, *shape[-1:])[start:stop]
            return np.ascontiguousarray(rows, np.float32).view(np.uint8)

        return Weight(self.name, F32, shape, read)

    def slice_columns(self, columns: range) -> "Weight":
        if columns.start % self.format.block_weights or columns.stop % self.format.block_weights:
            raise BraidError(f"{self.name} cannot be cut inside a {self.format.name} block")
        span = slice(self.format.num_bytes(columns.start), self.format.num_bytes(columns.stop))

        def read(start: int, stop: int) -> Bytes:
            return np.ascontiguousarray(self.read(start, stop)[:, span])

        return replace(self, shape=(*self.shape[:-1], len(columns)), read=read)


class TensorFile:
    """Rows are read rather than mapped: they count against the process's memory only while they are repacked, and
    a file that shrinks gives an error instead of a bus fault."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.descriptor = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise BraidError(f"cannot read {path}: {error.strerror}") from None
        weakref.finalize(self, os.close, self.descriptor)
        self.size = os.fstat(self.descriptor).st_size

    def read(self, offset: int, size: int) -> Bytes:
        data, done = np.empty(size, np.uint8), 0
        while done < size:
            if not (count := os.preadv(self.descriptor, [data[done : done + 2**30].data], offset + done)):
                raise BraidError(f"{self.path} is truncated")
            done += count
        return data

    def weight(self, name: str, format: Format, shape: tuple[int, ...], offset: int) -> Weight:
        num_columns = math.prod(shape[-1:])
        if num_columns % format.block_weights:
            raise BraidError(f"{self.path}: the rows of {name} are not whole {format.name} blocks")
        if (end := offset + format.num_bytes(math.prod(shape))) > self.size:
            raise BraidError(f"{self.path} is truncated: {name} ends at byte {end:,}, but the file has {self.size:,}")
        row_bytes = format.num_bytes(num_columns)

        def read(start: int, stop: int) -> Bytes:
            return self.read(offset + start * row_bytes, (stop - start) * row_bytes).reshape(stop - start, row_bytes)

        return Weight(name, format, shape, read)
