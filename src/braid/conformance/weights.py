"""Random weights in every format."""

import gguf
import numpy as np
from numpy.typing import ArrayLike

from braid.checkpoint import Weight
from braid.checkpoint.formats import BF16, E8M0, F16, F32, Bytes, Format, Parts

_GGUF_NAMES = """F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS
IQ3_S IQ4_NL IQ4_XS TQ1_0 TQ2_0 MXFP4"""
GGUF_FORMATS = {
    name: Format(name, *gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]) for name in _GGUF_NAMES.split()
}
FORMATS = GGUF_FORMATS | {
    "INT2": Format("INT2", 32, 8, F16, 32),
    "INT3": Format("INT3", 32, 12, F32, 64),
    "INT4": Format("INT4", 32, 16, F16, 128),
    "INT8": Format("INT8", 32, 32, BF16, 128),
    "FP8": Format("FP8", 1, 1, F32, 128),
    "MXFP8": Format("FP8", 1, 1, E8M0, 32),
    "MXFP4-safetensors": Format("FP4", 32, 16, E8M0, 32),
}


def stored(format: Format, shape: tuple[int, ...], data: Bytes) -> Weight:
    return Weight("test", format, shape, lambda start, stop: data[start:stop])


def floats(values: ArrayLike) -> Weight:
    array = np.ascontiguousarray(values, np.float32)
    return stored(F32, array.shape, array.reshape(-1, array.shape[-1]).view(np.uint8))


def _encoded(values: ArrayLike, format: Format) -> Bytes:
    return np.asarray(gguf.quantize(np.asarray(values, np.float32), gguf.GGMLQuantizationType[format.name])).view(
        np.uint8
    )


def random_weight(name: str, rows: int, columns: int, rng: np.random.Generator) -> Weight:
    """Random bytes, with numbers of a usual size."""
    format = FORMATS[name]
    if format.scale:
        shape, bits = (rows, format.num_groups(columns)), 8 * format.block_bytes // format.block_weights
        codes = rng.integers(0, 256, (rows, format.num_block_bytes(columns)), np.uint8)
        codes[(codes & 0x7F == 0x7F) & (format.name == "FP8")] = 0  # not a number
        exponents = rng.integers(0, 3, shape) - bits
        is_power = format.scale == E8M0
        scales = (
            (exponents + 127).astype(np.uint8)
            if is_power
            else _encoded(2.0**exponents * rng.uniform(1, 2, shape), format.scale)
        )
        zeros = rng.integers(0, 2**bits, shape, np.uint8) if format.has_zeros else None
        return stored(format, (rows, columns), Parts("bytes", codes, scales, zeros).join())
    if format.block_weights == 1:
        return stored(format, (rows, columns), _encoded(rng.normal(size=(rows, columns)), format))
    blocks = rng.integers(0, 256, (4000, format.block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        peaks = np.abs(format.decode(blocks, format.block_weights)).max(-1)
    usual = rng.choice(blocks[(peaks > 0.1) & (peaks < 8)], rows * columns // format.block_weights)
    return stored(format, (rows, columns), usual.reshape(rows, -1))
