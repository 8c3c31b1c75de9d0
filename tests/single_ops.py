"""Runs single ops on a backend."""

import gguf
import numpy as np

from braid.backends import create_backend
from braid.batch import Batch
from braid.checkpoint.formats import F32, gguf_format
from braid.checkpoint.weight import Weight

_NAMES = """F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS
IQ3_S IQ4_NL IQ4_XS TQ1_0 TQ2_0 MXFP4"""
FORMATS = {name: gguf_format(gguf.GGMLQuantizationType[name]) for name in _NAMES.split()}


def stored(format, shape, data):
    return Weight("test", format, shape, lambda start, stop: data[start:stop])


def floats(values):
    values = np.ascontiguousarray(values, np.float32)
    return stored(F32, values.shape, values.reshape(-1, values.shape[-1]).view(np.uint8))


def random_weight(name, rows, columns, rng):
    """Random bytes, keeping the blocks whose numbers are of a usual size."""
    format, kind = FORMATS[name], gguf.GGMLQuantizationType[name]
    if format.block_weights == 1:
        data = gguf.quantize(rng.normal(size=(rows, columns)).astype(np.float32), kind).view(np.uint8)
        return stored(format, (rows, columns), data)
    count = rows * columns // format.block_weights
    blocks = rng.integers(0, 256, (100 * count + 500, format.block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(blocks, kind)).max(-1)
    return stored(format, (rows, columns), blocks[(peaks > 0.1) & (peaks < 8)][:count].reshape(rows, -1))


def rows_batch(token_ids):
    """One sequence, with logits for all of its rows."""
    rows, pages = list(range(len(token_ids))), list(range(len(token_ids) // 32 + 1))
    return Batch.of(list(token_ids), rows, [0, len(rows)], pages, [0, len(pages)], rows)


def as_array(tensor):
    return tensor.read() if hasattr(tensor, "read") else tensor.numpy()


def run(backend, function, *inputs, num_threads=2):
    """function(ops, batch, *tensors), for arrays of [rows, width]."""
    tables = [floats(each) for each in inputs]
    forward = create_backend(backend, "cpu", num_threads).compile(
        lambda ops, batch: function(ops, batch, *(ops.embed(table, batch, 1.0) for table in tables))
    )
    return as_array(forward(rows_batch(range(len(inputs[0])))))


def relative_error(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)
