"""A tensor that stays in its file until some of its rows are read."""

import math
import mmap
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from braid.checkpoint.files import UNFINISHED, check_beginning, unreadable
from braid.checkpoint.formats import F32, Bytes, Floats, Format, Indices, Parts
from braid.errors import BraidError


@dataclass(frozen=True, eq=False)
class Weight:
    """The last axis is a row; all the others together count rows."""

    name: str  # as stored
    format: Format
    shape: tuple[int, ...]
    read: Callable[[int, int], Bytes]  # rows start:stop, as [stop - start, row_bytes]
    # The same rows where they lie in a mapping of the file, if they do. The flag asks for the mapping that lasts.
    view: Callable[[int, int, bool], Parts] | None = None
    groups: Callable[[], Indices | None] = lambda: None  # each column's group, where they are not in order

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

    def float_rows(self, start: int, stop: int) -> Floats:
        return self.format.decode(self.read(start, stop), self.num_columns, self.groups())

    def to_floats(self) -> Floats:
        return self.float_rows(0, self.num_rows).reshape(self.shape)

    def recode(self, format: Format, encode: Callable[[Floats], Bytes]) -> "Weight":
        return Weight(self.name, format, self.shape, lambda start, stop: encode(self.float_rows(start, stop)))

    def slice_rows(self, rows: range) -> "Weight":
        whole = self.view

        def read(start: int, stop: int) -> Bytes:
            return self.read(rows.start + start, rows.start + stop)

        def view(start: int, stop: int, lasting: bool) -> Parts:
            assert whole
            return whole(rows.start + start, rows.start + stop, lasting)

        # Some packings hold eight rows in a word.
        is_viewable = whole and not (self.format.has_zeros and (rows.start % 8 or rows.stop % 8))
        return replace(self, shape=(len(rows), self.num_columns), read=read, view=view if is_viewable else None)

    def reorder(self, order: Indices) -> "Weight":
        """The rows of a matrix, or the numbers of a vector, that `order` lists."""
        if len(self.shape) == 1:
            return self.map(lambda values: values[order], (len(order),))

        def read(start: int, stop: int) -> Bytes:
            wanted = order[start:stop]
            first = int(wanted.min())
            return self.read(first, int(wanted.max()) + 1)[wanted - first]

        return replace(self, shape=(len(order), self.num_columns), read=read, view=None)

    def map(self, function: Callable[[Floats], Floats], shape: tuple[int, ...] | None = None) -> "Weight":
        """A float32 weight that is computed from this one. For small tensors."""
        shape = self.shape if shape is None else shape

        def read(start: int, stop: int) -> Bytes:
            rows = function(self.to_floats()).reshape(-1, *shape[-1:])[start:stop]
            return np.ascontiguousarray(rows, np.float32).view(np.uint8)

        return Weight(self.name, F32, shape, read)

    def can_cut(self, column: int) -> bool:
        """Whether no block, and no group under one scale, has columns on both sides."""
        format = self.format
        unit = format.group if format.num_groups(self.num_columns) > 1 else format.block_weights
        return column in (0, self.num_columns) or (column % unit == 0 and self.groups() is None)

    def slice_columns(self, columns: range) -> "Weight":
        if len(self.shape) == 1:
            return self.reorder(np.asarray(columns))
        assert self.can_cut(columns.start) and self.can_cut(columns.stop)
        format, whole, groups = self.format, self.view, slice(None)
        first, last = format.num_block_bytes(columns.start), format.num_block_bytes(columns.stop)
        spans = {"words": slice(first // 4, last // 4), "awq": slice(columns.start, columns.stop)}
        if format.num_groups(self.num_columns) > 1:
            groups = slice(columns.start // format.group, format.num_groups(columns.stop))

        def cut(parts: Parts) -> Parts:
            blocks = parts.blocks[:, spans.get(parts.packing, slice(first, last))]
            return Parts(parts.packing, blocks, *(None if each is None else each[:, groups] for each in parts[2:]))

        def view(start: int, stop: int, lasting: bool) -> Parts:
            assert whole
            return cut(whole(start, stop, lasting))

        def read(start: int, stop: int) -> Bytes:
            if whole and not format.has_zeros:  # touches only the pages of these columns
                return view(start, stop, False).join()
            return cut(format.split(self.read(start, stop), self.num_columns)).join()

        return replace(self, shape=(*self.shape[:-1], len(columns)), read=read, view=view if whole else None)


class TensorFile:
    """Rows that are read count against the process's memory only while they are repacked. So do those in a mapping
    that does not last."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a pipe would wait
        except OSError as error:
            raise unreadable(path, error) from None
        weakref.finalize(self, os.close, self.descriptor)
        self.size = os.fstat(self.descriptor).st_size
        self._lasting: mmap.mmap | None = None
        if not path.is_file():
            raise BraidError(f"{path} is not a regular file")
        if os.path.exists(f"{path}.aria2") or not self.size:  # aria2 fills a file of the full size
            raise BraidError(f"{path} is {'still being written' if self.size else 'empty'} ({UNFINISHED})")
        check_beginning(path, os.pread(self.descriptor, 64, 0))

    def map(self, offset: int, size: int, lasting: bool) -> Bytes:
        """The mapping lives as long as the array. Those that last share one, since each holds a descriptor."""
        if os.fstat(self.descriptor).st_size < self.size:
            raise BraidError(f"{self.path} is truncated")
        mapping = self._lasting if lasting else None
        if mapping is None:
            mapping = mmap.mmap(self.descriptor, self.size, access=mmap.ACCESS_READ)
            self._lasting = mapping if lasting else self._lasting
        return np.frombuffer(mapping, np.uint8, size, offset)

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
            sizes = f"{name} ends at byte {end:,}, but the file has {self.size:,}"
            raise BraidError(f"{self.path} is truncated: {sizes} ({UNFINISHED})")
        row_bytes = format.num_bytes(num_columns)

        def read(start: int, stop: int) -> Bytes:
            return self.read(offset + start * row_bytes, (stop - start) * row_bytes).reshape(stop - start, row_bytes)

        def view(start: int, stop: int, lasting: bool) -> Parts:
            rows = self.map(offset + start * row_bytes, (stop - start) * row_bytes, lasting)
            return Parts("bytes", rows.reshape(stop - start, row_bytes))

        return Weight(name, format, shape, read, view)
