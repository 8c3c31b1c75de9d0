"""Finds the quantized layers, and the scales of the KV cache, among a folder's tensors."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial

from braid.checkpoint.config import Config
from braid.checkpoint.formats import FLOATS
from braid.checkpoint.safetensors.packed import PackedLayer, ScaleRows
from braid.checkpoint.safetensors.schemes import read_schemes
from braid.checkpoint.store import Stored
from braid.checkpoint.weight import Weight

# For FP8 scales that follow no grid. Takes the config, every layer's tensors by the last part of their names, and one
# layer's name. Returns None for a layer whose scales are ordinary.
FindScaleRows = Callable[[Config, Mapping[str, Mapping[str, Weight]], str], ScaleRows | None]

_MARKS = {"qweight", "scales", "weight_packed", "weight_scale", "weight_scale_inv"}
_PARTS = _MARKS | {"weight", "qzeros", "g_idx", "weight_g_idx", "weight_zero_point", "weight_shape"}
_PARTS |= {"weight_global_scale", "weight_scale_2"}
# Braid rounds activations in its own way, and never queries or probabilities.
_FOR_ACTIVATIONS = re.compile(r"\.((input|output|q|prob|act)_(global_)?scale|(input|output|[qkv])_zero_point)$")
_CACHE_SCALE = re.compile(r"(.*\.self_attn)\.(?:(?:attn\.|[kv]_proj\.)?(k|v|kv)_scale|([kv])_proj\.output_scale)")
_STACK_SCALE = re.compile(r"(.*\.experts\.\w+_proj)_(scale(?:_inv)?)")


def gather_layers(
    source: str, config: Config, tensors: Mapping[str, Weight], find_scale_rows: FindScaleRows
) -> dict[str, Stored]:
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
            source, name, layers[name], schemes(name), shape, find_scale_rows(config, layers, name)
        ).weight()

    for name, parts in layers.items():
        if name in packed:
            result[name if name in tensors else f"{name}.weight"] = partial(build, name)
        else:
            result |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
    return result
