"""Compact tables of names and tensors.

A large mixture of experts has hundreds of thousands of tensors. These tables hold them in a few arrays, and make a
Python object for one only when it is asked for.
"""

from array import array
from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from braid.checkpoint.formats import Format
from braid.checkpoint.weight import TensorFile, Weight


class TensorType(NamedTuple):
    format: Format
    shape: tuple[int, ...]


class Entry(NamedTuple):
    """One tensor, as a file's header describes it."""

    file: TensorFile
    offset: int
    type: TensorType


class Names:
    """A list of distinct names, kept as one string, in which a name's index is found by its hash."""

    def __init__(self, names: Collection[str]) -> None:
        self._text = "".join(names)
        self._bounds = array("q", accumulate(map(len, names), initial=0))
        hashes = np.fromiter(map(hash, names), np.int64, len(names))
        order = np.argsort(hashes).astype(np.int64)
        # One item is read several times faster from the standard library's arrays than from NumPy's.
        self._sorted_hashes = array("q", hashes[order].tobytes())
        self._index_of_hash = array("q", order.tobytes())

    def __len__(self) -> int:
        return len(self._sorted_hashes)

    def __iter__(self) -> Iterator[str]:
        return (self._text[start:stop] for start, stop in pairwise(self._bounds))

    def __getitem__(self, index: int) -> str:
        return self._text[self._bounds[index] : self._bounds[index + 1]]

    def find(self, name: object) -> int | None:
        """Returns the index of a name, or None if it is not in the list."""
        wanted = hash(name)
        hashes = self._sorted_hashes
        position = bisect_left(hashes, wanted)
        while position < len(hashes) and hashes[position] == wanted:
            index = self._index_of_hash[position]
            if self[index] == name:
                return index
            position += 1
        return None


class TensorTable:
    """The tensors of a folder's files, each known by its index."""

    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self.names = Names(entries)
        self.types = [entry.type for entry in entries.values()]  # equal ones are one object
        self._files = [entry.file for entry in entries.values()]
        self._offsets = array("q", (entry.offset for entry in entries.values()))

    def weight(self, index: int) -> Weight:
        format, shape = self.types[index]
        return self._files[index].weight(self.names[index], format, shape, self._offsets[index])
