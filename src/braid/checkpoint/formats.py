"""The ways in which a row of weights can be stored."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Format:
    """A row is a run of blocks, each of which holds `block_weights` weights in `block_bytes` bytes."""

    name: str
    block_weights: int
    block_bytes: int

    def num_bytes(self, num_weights: int) -> int:
        return num_weights // self.block_weights * self.block_bytes

    def decode(self, rows: Bytes) -> Floats:
        rows = np.ascontiguousarray(rows)
        if self.name == "BF16":
            return (rows.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        if self.block_weights == 1:
            return rows.view(f"<f{self.block_bytes}").astype(np.float32)
        import gguf  # slow to import, and the native backend decodes matrices itself

        return gguf.dequantize(rows, gguf.GGMLQuantizationType[self.name])


F32, F16, BF16 = Format("F32", 1, 4), Format("F16", 1, 2), Format("BF16", 1, 2)

GGUF_FORMATS = {  # by the type's number in a file
    0: F32,
    1: F16,
    30: BF16,
    2: Format("Q4_0", 32, 18),
    6: Format("Q5_0", 32, 22),
    8: Format("Q8_0", 32, 34),
    12: Format("Q4_K", 256, 144),
    13: Format("Q5_K", 256, 176),
    14: Format("Q6_K", 256, 210),
    39: Format("MXFP4", 32, 17),
}
