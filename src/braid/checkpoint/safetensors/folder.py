"""Folders as transformers saves them."""

import re
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open

from braid.checkpoint.config import Config, read_config
from braid.checkpoint.files import UNFINISHED, why_missing
from braid.checkpoint.formats import BF16, F16, F32, Format
from braid.checkpoint.safetensors.quantized import FindScaleRows, gather_layers
from braid.checkpoint.safetensors.schemes import SUPPORTED
from braid.checkpoint.store import Stored, WeightStore
from braid.checkpoint.weight import TensorFile, Weight
from braid.errors import BraidError

INDEX = "model.safetensors.index.json"
QUANTIZATION_FILES = ("quantization_config.json", "quantize_config.json", "quant_config.json")


def read_folder(
    folder: Path, config: Config, named: Path | None, find_scale_rows: FindScaleRows
) -> Mapping[str, Stored]:
    """`named` is a file in the folder that the user pointed at."""
    tensors: dict[str, Weight] = {}
    for path in _weight_files(folder, named):
        for weight in read_safetensors(path):
            if weight.name in tensors:
                raise BraidError(f"{path}: the tensor {weight.name} is in another file too")
            if not weight.name.endswith("rotary_emb.inv_freq"):  # old exports saved what the config defines
                tensors[weight.name] = weight
    return gather_layers(str(folder), _with_quantization(folder, config), tensors, find_scale_rows)


def _with_quantization(folder: Path, config: Config) -> Config:
    """Older tools keep their config in a file of its own, and leave the method to be told from its name."""
    found = [name for name in QUANTIZATION_FILES if (folder / name).exists()]
    if "quantization_config" in config or not found:
        return config
    method = dict(zip(QUANTIZATION_FILES, (None, "gptq", "awq"), strict=True))[found[0]]
    return config.with_defaults(
        quantization_config=read_config(folder / found[0]).with_defaults(quant_method=method).values
    )


def assume_weights(config: Config) -> WeightStore:
    """For a config with no weights beside it. Scales, and layers that stay unquantized, are not counted."""
    quantization = config.section("quantization_config")
    if quantization.values:
        bits = quantization.integer("bits", 8, high=32)
        format = Format(f"{quantization.text('quant_method', 'quantized')} {bits}-bit", 8, bits)
    else:
        format = {"float32": F32, "float16": F16}.get(
            config.text("dtype", config.text("torch_dtype", "bfloat16")), BF16
        )
    return WeightStore(config.source, {}, lambda name: name, {}, assumed=format)


def _weight_files(folder: Path, named: Path | None) -> list[Path]:
    listed = read_config(folder / INDEX, optional=True).section("weight_map")
    names = {listed.text(tensor) for tensor in listed.values}
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise BraidError(f"{folder / INDEX} lists {name}, which is outside its folder")
        if not (folder / name).exists():
            raise BraidError(f"{folder / name} is missing; {INDEX} lists it{why_missing(folder / name)}")
    paths = sorted({folder / name for name in names} | set(folder.glob("model*.safetensors")))
    if named and named not in paths:
        return [named]
    if not paths:
        remark = why_missing(folder, "*") or " (pickled weights are never loaded)"
        raise BraidError(f"{folder} has no model*.safetensors or .gguf file{remark}")
    return paths


def read_safetensors(path: Path) -> list[Weight]:
    file = TensorFile(path)
    try:
        with safe_open(path, "numpy") as header:
            parts = {name: header.get_slice(name) for name in header.offset_keys()}
            entries = [(name, part.get_dtype(), tuple(part.get_shape())) for name, part in parts.items()]
    except (SafetensorError, OSError) as error:
        raise BraidError(f"{path} is truncated ({UNFINISHED}) or is not a safetensors file ({error})") from None
    # The library has checked that the tensors follow the header and each other with no gaps.
    offset = 8 + int.from_bytes(file.read(0, 8).tobytes(), "little")
    weights = []
    for name, dtype, shape in entries:
        bits = int(match[0]) if (match := re.search(r"\d+", dtype)) else 8  # BOOL
        if bits % 8:
            raise BraidError(f"{path}: the tensor {name} has the type {dtype}; supported are {SUPPORTED}")
        weights.append(file.weight(name, Format(dtype, 1, bits // 8), shape, offset))
        offset += weights[-1].num_bytes
    return weights
