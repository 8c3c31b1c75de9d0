"""Writes checkpoints with very many experts as sparse files, and counts the objects that describing them keeps."""

import gc
import json
import math
import os
import sys

ITEM_BYTES = {"BF16": 2, "F16": 2, "F32": 4, "I32": 4, "F8_E4M3": 1}
GROUP = 32

QUANTIZATION_CONFIGS = {
    "bf16": {},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": GROUP},
    "fp8": {"quant_method": "fp8", "weight_block_size": [GROUP, GROUP]},
}


def layer_tensors(name, storage, rows, columns):
    """Returns the type and shape of each tensor that one matrix is stored in, by name."""
    if storage == "gptq":
        parts = {
            "qweight": ("I32", [columns // 8, rows]),
            "qzeros": ("I32", [columns // GROUP, rows // 8]),
            "scales": ("F16", [columns // GROUP, rows]),
            "g_idx": ("I32", [columns]),
        }
    elif storage == "fp8":
        parts = {"weight": ("F8_E4M3", [rows, columns]), "weight_scale_inv": ("F32", [rows // GROUP, columns // GROUP])}
    else:
        parts = {"weight": (storage.upper(), [rows, columns])}
    return {f"{name}.{part}": tensor for part, tensor in parts.items()}


def write_sparse(path, tensors):
    """Writes a safetensors file whose tensors are a hole, and so read as zeros."""
    header = {}
    offset = 0
    for name, (dtype, shape) in tensors.items():
        end = offset + math.prod(shape) * ITEM_BYTES[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(path, 8 + len(text) + offset)


def count_kept(function):
    """Calls a function. Returns its result, and how many more objects are alive after it, strings and numbers too."""
    gc.collect()
    num_blocks = sys.getallocatedblocks()
    num_containers = len(gc.get_objects())
    result = function()
    gc.collect()
    return result, max(sys.getallocatedblocks() - num_blocks, len(gc.get_objects()) - num_containers)
