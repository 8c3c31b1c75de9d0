"""Finds the quantized layers, and the scales of the KV cache, among a folder's tensors."""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from braid.checkpoint.config import Config
from braid.checkpoint.formats import FLOATS, Indices
from braid.checkpoint.safetensors.packed import PackedLayer, ScaleRows, array
from braid.checkpoint.safetensors.schemes import read_schemes
from braid.checkpoint.store import Stored
from braid.checkpoint.weight import Weight

_MARKS = {"qweight", "scales", "weight_packed", "weight_scale", "weight_scale_inv"}
_PARTS = _MARKS | {"weight", "qzeros", "g_idx", "weight_g_idx", "weight_zero_point", "weight_shape"}
_PARTS |= {"weight_global_scale", "weight_scale_2"}
# Braid rounds activations in its own way, and never queries or probabilities.
_FOR_ACTIVATIONS = re.compile(r"\.((input|output|q|prob|act)_(global_)?scale|(input|output|[qkv])_zero_point)$")
_CACHE_SCALE = re.compile(r"(.*\.self_attn)\.(?:(?:attn\.|[kv]_proj\.)?(k|v|kv)_scale|([kv])_proj\.output_scale)")
_STACK_SCALE = re.compile(r"(.*\.experts\.\w+_proj)_(scale(?:_inv)?)")


def gather_layers(source: str, config: Config, tensors: Mapping[str, Weight]) -> dict[str, Stored]:
    """The tensors, with each quantized layer's as one `weight`, and cache scales as `k_scale` and `v_scale`."""
    result: dict[str, Stored] = {}
    layers: dict[str, dict[str, Weight]] = defaultdict(dict)
    for name, tensor in tensors.items():
        layer, _, part = name.rpartition(".")
        if match := _CACHE_SCALE.fullmatch(name):
            result |= {
                f"{match[1]}.{side}_scale": tensor
                for side in match[2] or match[3]
                if len(match[2] or "") < 2 or f"{match[1]}.{side}_scale" not in result
            }
        elif part in _PARTS:
            layers[layer][part] = tensor
        elif (match := _STACK_SCALE.fullmatch(name)) and match[1] in tensors:
            layers[match[1]] |= {"weight": tensors[match[1]], f"weight_{match[2]}": tensor}
        elif not _FOR_ACTIVATIONS.search(name):
            result[name] = tensor
    packed = {
        name
        for name, parts in layers.items()
        if parts.keys() & _MARKS or any(each.format not in FLOATS for each in parts.values())
    }
    schemes = read_schemes(
        config.section("quantization_config"), next((name for name in layers if name in packed), "the model")
    )

    def build(name: str, shape: tuple[int, ...]) -> Weight:
        return PackedLayer(
            source, name, layers[name], schemes(name), shape, _mimo_scales(config, layers, name)
        ).weight()

    for name, parts in layers.items():
        if name in packed:
            result[name if name in tensors else f"{name}.weight"] = partial(build, name)
        else:
            result |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
    return result


def _mimo_scales(config: Config, layers: Mapping[str, Mapping[str, Weight]], name: str) -> ScaleRows | None:
    """MiMo's full-attention layers were quantized in blocks of 128 rows with each head's V right under its K. So every
    head has K scales of its own, and the last of them covers the first rows of V too."""
    attention, _, projection = name.rpartition(".")
    if config.text("model_type") != "mimo_v2_flash" or projection not in ("k_proj", "v_proj"):
        return None
    keys, values = (layers.get(f"{attention}.{side}_proj", {}) for side in "kv")
    if not all({"weight", "weight_scale_inv"} <= each.keys() for each in (keys, values)):
        return None
    key_scales, value_scales = keys["weight_scale_inv"], values["weight_scale_inv"]
    key_width, value_width = config.integer("head_dim", 192), config.integer("v_head_dim", 128)
    heads, num_key_blocks = keys["weight"].num_rows // key_width, -(-key_width // 128)
    num_value_blocks = -(-(key_width + value_width) // 128) - num_key_blocks
    if (
        not heads * num_key_blocks == key_scales.num_rows != -(-heads * key_width // 128)
        or value_scales.shape != (heads * num_value_blocks, key_scales.num_columns)
        or value_scales.format != key_scales.format
        or values["weight"].num_rows != heads * value_width
    ):
        return None

    def rows(numbers: Indices) -> NDArray[Any]:
        by_head = np.hstack([array(each).reshape(heads, -1, each.num_columns) for each in (key_scales, value_scales)])
        head, row = np.divmod(numbers, key_width if projection == "k_proj" else value_width)
        return np.asarray(by_head[head, (row + key_width * (projection == "v_proj")) // 128])

    return rows
