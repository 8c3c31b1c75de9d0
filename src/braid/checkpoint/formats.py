"""The ways in which a row of weights can be stored."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]
Indices = NDArray[np.integer]

AWQ_NIBBLES = np.array([0, 4, 1, 5, 2, 6, 3, 7])  # where each of eight rows is in a word

Packing = Literal["bytes", "words", "awq", "signed"]


class Parts(NamedTuple):
    """Some rows, as arrays with any strides, so that they can be views of a file.

    By packing, `blocks` is: [rows, bytes]; [rows, 32-bit words]; [rows / 8, columns] words of eight rows' nibbles; or
    [rows, bytes] with the top bit of each byte inverted.
    """

    packing: Packing
    blocks: NDArray[Any]
    scales: NDArray[Any] | None = None  # [rows, groups], as unsigned integers of the scales' size
    zeros: Bytes | None = None  # [rows, groups]

    def join(self) -> Bytes:
        """The rows as `Format` describes them."""
        blocks = self.blocks ^ np.uint8(0x80) if self.packing == "signed" else self.blocks
        if self.packing == "awq":
            shifts = (4 * AWQ_NIBBLES[:, None]).astype(np.uint32)
            codes = (blocks[:, None] >> shifts).astype(np.uint8).reshape(-1, blocks.shape[1])
            blocks = codes[:, ::2] & 15 | codes[:, 1::2] << 4
        parts = [part for part in (blocks, self.scales, self.zeros) if part is not None]
        return np.concatenate([np.ascontiguousarray(part).view(np.uint8) for part in parts], axis=1)


@dataclass(frozen=True)
class Format:
    """A row is a run of blocks, each of which holds `block_weights` weights in `block_bytes` bytes.

    GGUF's blocks contain their scales. In a format with a `scale`, the blocks are a little-endian bit stream of bare
    codes, and are followed by a scale for every `group` weights and then, for integer codes, by as many zero bytes.
    """

    name: str
    block_weights: int
    block_bytes: int
    scale: "Format | None" = None
    group: int = 0

    def __str__(self) -> str:
        return "MX" * (self.scale == E8M0) + self.name

    @property
    def has_zeros(self) -> bool:
        return self.name.startswith("INT")

    def num_groups(self, num_weights: int) -> int:
        return -(-num_weights // self.group) if self.scale else 0

    def num_block_bytes(self, num_weights: int) -> int:
        return -(-num_weights * self.block_bytes // self.block_weights)

    def num_bytes(self, num_weights: int) -> int:
        group_bytes = self.scale.block_bytes + self.has_zeros if self.scale else 0
        return self.num_block_bytes(num_weights) + self.num_groups(num_weights) * group_bytes

    def split(self, rows: Bytes, num_weights: int) -> Parts:
        if not self.scale:
            return Parts("bytes", rows)
        size = self.scale.block_bytes
        ends = np.cumsum([self.num_block_bytes(num_weights), self.num_groups(num_weights) * size])
        blocks, scales, zeros = np.split(rows, ends, axis=1)
        return Parts("bytes", blocks, np.ascontiguousarray(scales).view(f"<u{size}"), zeros if self.has_zeros else None)

    def decode(self, rows: Bytes, num_weights: int, groups: Indices | None = None) -> Floats:
        """`groups` has each column's group, where they are not in order."""
        _, blocks, scales, zeros = self.split(rows, num_weights)
        if self.scale is None or scales is None:
            return self._decode_blocks(np.ascontiguousarray(rows))
        groups = np.arange(num_weights) // self.group if groups is None else groups
        codes = read_bits(blocks, 8 * self.block_bytes // self.block_weights, np.arange(num_weights))
        values = _minifloats(self.name)[codes] if zeros is None else codes.astype(np.float32) - zeros[:, groups]
        return np.ascontiguousarray(values * self.scale._decode_blocks(scales.view(np.uint8))[:, groups], np.float32)

    def _decode_blocks(self, rows: Bytes) -> Floats:
        if self == BF16:
            return (rows.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        if self == E8M0:
            return np.asarray(_minifloats(self.name)[rows])
        if self.block_weights == 1:
            return rows.view(f"<f{self.block_bytes}").astype(np.float32)
        import gguf  # slow to import, and the native backend decodes matrices itself

        return gguf.dequantize(rows, gguf.GGMLQuantizationType[self.name])


def _minifloats(name: str) -> Floats:
    """The value of each code."""
    import ml_dtypes

    kind = {"FP8": ml_dtypes.float8_e4m3fn, "FP4": ml_dtypes.float4_e2m1fn, "E8M0": ml_dtypes.float8_e8m0fnu}[name]
    return np.asarray(np.arange(16 if name == "FP4" else 256, dtype=np.uint8).view(kind), np.float32)


def read_bits(streams: Bytes, bits: int, indices: Indices) -> Bytes:
    """These codes of each row, which is a little-endian bit stream."""
    first, last = indices * bits // 8, (indices * bits + bits - 1) // 8
    pairs = streams[:, first] | streams[:, last].astype(np.uint16) << 8 if 8 % bits else streams[:, first]
    return np.asarray(pairs >> (indices * bits % 8).astype(np.uint8) & (2**bits - 1), np.uint8)


F32, F16, BF16, E8M0 = Format("F32", 1, 4), Format("F16", 1, 2), Format("BF16", 1, 2), Format("E8M0", 1, 1)
FLOATS = (F32, F16, BF16)
Q4_0, Q8_0 = Format("Q4_0", 32, 18), Format("Q8_0", 32, 34)

_USUAL_GGUF = {  # by the type's number. A file with only these does not wait for the gguf package to be imported.
    0: F32,
    1: F16,
    2: Q4_0,
    6: Format("Q5_0", 32, 22),
    8: Q8_0,
    12: Format("Q4_K", 256, 144),
    13: Format("Q5_K", 256, 176),
    14: Format("Q6_K", 256, 210),
    30: BF16,
}


def gguf_format(number: int) -> Format | None:
    """None for a type that the gguf package does not know."""
    if number in _USUAL_GGUF:
        return _USUAL_GGUF[number]
    import gguf

    return next((Format(kind.name, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items() if kind == number), None)
