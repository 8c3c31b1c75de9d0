"""Quantizes float matrices as they are read, with the rounding of llama.cpp's own quantizer."""

import re

import numpy as np

from braid.checkpoint.formats import FLOATS, Q4_0, Q8_0, Bytes, Floats, Format
from braid.checkpoint.weight import Weight

TARGETS = {"q8_0": Q8_0, "q4_0": Q4_0}

_SPARED = re.compile(r"\.(gate|shared_expert_gate|conv1d)\.weight$")  # routers, and a layer that is no product


def requantize(name: str, weight: Weight, target: Format) -> Weight:
    """Returns a float matrix in the target format, and any other weight as it is. `name` is the model's for it.

    Matrices whose rows are not whole blocks stay as they are too.
    """
    is_float_matrix = len(weight.shape) >= 2 and weight.format in FLOATS
    if not is_float_matrix or weight.num_columns % target.block_weights or _SPARED.search(name):
        return weight
    import gguf

    def encode(rows: Floats) -> Bytes:
        with np.errstate(invalid="ignore"):  # a weight that is not finite passes that on to its scale
            return np.asarray(gguf.quantize(rows, gguf.GGMLQuantizationType[target.name]), np.uint8)

    return weight.recode(target, encode)
