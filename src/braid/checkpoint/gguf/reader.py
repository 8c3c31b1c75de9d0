"""The GGUF container, split or whole.

Read by hand because the `gguf` package's reader takes four seconds on a 49,000-token vocabulary.
"""

import mmap
import re
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import SequenceMatcher
from pathlib import Path, PurePath
from typing import Any

from braid.checkpoint.config import Config
from braid.checkpoint.files import UNFINISHED, why_missing
from braid.checkpoint.formats import Format, gguf_format
from braid.checkpoint.weight import TensorFile, Weight
from braid.errors import BraidError

SPLIT_SUFFIX = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_MAX_ITEMS = 2**22  # in an array, and of keys or tensors
_LENGTH = struct.Struct("<Q")


class _Header:
    def __init__(self, file: TensorFile, data: mmap.mmap) -> None:
        self.file, self.data, self.offset = file, data, 4
        version, num_tensors, num_keys = self.unpack("IQQ")
        if version not in (2, 3):
            raise BraidError(f"{file.path} has GGUF version {version}; little-endian versions 2 and 3 are supported")
        self.num_tensors = self.bounded(num_tensors)
        pairs = ((self.strings(1)[0], self.value(*self.unpack("I"))) for _ in range(self.bounded(num_keys)))
        self.metadata = Config(dict(pairs), str(file.path))

    def bounded(self, count: int, limit: int = _MAX_ITEMS) -> int:
        if count > limit:
            raise BraidError(f"{self.file.path} is damaged: its header has a count of {count:,}, above {limit:,}")
        return count

    def unpack(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from("<" + layout, self.data, self.offset)
        self.offset += struct.calcsize("<" + layout)
        return values

    def strings(self, count: int) -> list[str]:
        data, end, size, strings = self.data, self.offset, self.file.size, []
        for _ in range(count):
            start = end + 8
            end = start + _LENGTH.unpack_from(data, end)[0]
            if end > size:
                raise struct.error
            strings.append(data[start:end].decode(errors="replace"))
        self.offset = end
        return strings

    def values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return self.strings(count)
        if kind not in _SCALARS:
            raise BraidError(f"{self.file.path} is damaged: its header has a value of unknown type {kind}")
        return list(self.unpack(f"{count}{_SCALARS[kind]}"))

    def value(self, kind: int) -> Any:
        if kind != _ARRAY:
            return self.values(kind, 1)[0]
        kind, count = self.unpack("IQ")
        return self.values(kind, self.bounded(count))

    def format(self, name: str, number: int) -> Format:
        if format := gguf_format(number):
            return format
        raise BraidError(f"{self.file.path}: the tensor {name} has the type {number}, which is not one of GGUF's")

    def tensors(self) -> list[Weight]:
        entries = []
        for _ in range(self.num_tensors):
            name = self.strings(1)[0]
            shape = self.unpack(f"{self.bounded(self.unpack('I')[0], 4)}Q")[::-1]
            number, offset = self.unpack("IQ")
            entries.append((name, self.format(name, number), shape, offset))
        start = self.offset + -self.offset % self.metadata.integer("general.alignment", 32)
        return [self.file.weight(name, format, shape, start + offset) for name, format, shape, offset in entries]


@contextmanager
def _open(path: Path) -> Iterator[_Header]:
    file = TensorFile(path)
    if file.size < 4 or file.read(0, 4).tobytes() != b"GGUF":
        raise BraidError(f"{path} is not a GGUF file")
    with mmap.mmap(file.descriptor, 0, access=mmap.ACCESS_READ) as data:
        try:
            yield _Header(file, data)
        except struct.error:
            raise BraidError(f"{path} is truncated: it ends inside its header ({UNFINISHED})") from None


def _parts(path: Path) -> list[Path]:
    """Names are not resolved: in a Hub cache each part is a link to a file that is named by its hash."""
    if not (match := SPLIT_SUFFIX.search(path.name)):
        return [path]
    stem, count = path.name[: match.start()], match[2]
    parts = [path.with_name(f"{stem}-{number:05d}-of-{count}.gguf") for number in range(1, int(count) + 1)]
    for part in parts:
        if not part.exists():
            raise BraidError(f"{part} is missing; it is one of the model's {len(parts)} parts{why_missing(part)}")
    return parts or [path]


def mtp_files(model: PurePath, files: Iterable[PurePath]) -> list[PurePath]:
    """The `mtp-*.gguf` files in the model's folder, from the one whose name is most like its own."""
    heads = sorted(file for file in files if file.parent == model.parent and file.match("mtp-*.gguf"))
    return sorted(heads, key=lambda head: -SequenceMatcher(None, head.name, model.name).ratio())


def read_metadata(path: Path) -> Config:
    with _open(_parts(path)[0]) as header:
        return header.metadata


def read_gguf(path: Path) -> tuple[Config, dict[str, Weight]]:
    parts, headers = _parts(path), []
    tensors: dict[str, Weight] = {}
    for number, part in enumerate(parts):
        with _open(part) as header:
            headers.append(header.metadata)
            place = (
                header.metadata.integer("split.no", 0, low=0),
                header.metadata.integer("split.count", 1, low=0) or 1,
            )
            if place != (number, len(parts)):
                raise BraidError(
                    f"{part} is part {place[0] + 1} of {place[1]}, so its name must end in "
                    f"-{place[0] + 1:05d}-of-{place[1]:05d}.gguf, with the other parts beside it"
                )
            for weight in header.tensors():
                if tensors.setdefault(weight.name, weight) is not weight:
                    raise BraidError(f"{part}: the tensor {weight.name} is stored twice")
    return headers[0], tensors
