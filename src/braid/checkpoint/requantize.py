"""Quantizes float matrices as they are read, with the rounding of llama.cpp's own quantizer."""

import re

import numpy as np

from braid.checkpoint.formats import FLOATS, Q4_0, Q8_0, Bytes, Floats, Format
from braid.checkpoint.weight import Weight

TARGETS = {"q8_0": Q8_0, "q4_0": Q4_0}

_SPARED = re.compile(r"\.(gate|shared_expert_gate|conv1d)\.weight$")  # routers, and a layer that is no product


def requantize(name: str, weight: Weight, target: Format) -> Weight:
    """`name` is the model's. Vectors stay as they are, as do rows that are not whole blocks."""
    if len(weight.shape) < 2 or weight.format not in FLOATS or weight.num_columns % 32 or _SPARED.search(name):
        return weight
    import gguf

    def encode(rows: Floats) -> Bytes:
        return np.asarray(gguf.quantize(rows, gguf.GGMLQuantizationType[target.name]), np.uint8)

    return weight.recode(target, encode)
