"""Folders as transformers saves them."""

from pathlib import Path

from safetensors import SafetensorError, safe_open

from braid.checkpoint.config import Config, read_config
from braid.checkpoint.containers import OTHER_PARTS, name_map
from braid.checkpoint.formats import BF16, F16, F32, Format
from braid.checkpoint.store import WeightStore
from braid.checkpoint.weight import TensorFile, Weight
from braid.errors import BraidError

INDEX = "model.safetensors.index.json"
_FORMATS = {format.name: format for format in (F32, F16, BF16)}


def open_folder(folder: Path, config: Config, named: Path | None) -> WeightStore:
    """`named` is a file in the folder that the user pointed at."""
    if "quantization_config" in config:
        method = config.section("quantization_config").text("quant_method", "unnamed")
        raise BraidError(f"{folder}: {method} quantization is not supported; use GGUF or unquantized safetensors")
    tensors: dict[str, Weight] = {}
    for path in _weight_files(folder, named):
        for weight in read_safetensors(path):
            if weight.name in tensors:
                raise BraidError(f"{path}: the tensor {weight.name} is in another file too")
            if not weight.name.endswith("rotary_emb.inv_freq"):  # old exports saved what the config defines
                tensors[weight.name] = weight
    return WeightStore(str(folder), tensors, name_map(config, tensors), OTHER_PARTS)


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
            raise BraidError(f"{folder / name} is missing; {INDEX} lists it")
    paths = sorted({folder / name for name in names} | set(folder.glob("model*.safetensors")))
    if named and named not in paths:
        return [named]
    if not paths:
        raise BraidError(f"{folder} has no model*.safetensors or .gguf file (pickled weights are never loaded)")
    return paths


def read_safetensors(path: Path) -> list[Weight]:
    file = TensorFile(path)
    try:
        with safe_open(path, "numpy") as header:
            parts = {name: header.get_slice(name) for name in header.offset_keys()}
            entries = [(name, part.get_dtype(), tuple(part.get_shape())) for name, part in parts.items()]
    except (SafetensorError, OSError) as error:
        raise BraidError(f"{path} is truncated or is not a safetensors file ({error})") from None
    # The library has checked that the tensors follow the header and each other with no gaps.
    offset = 8 + int.from_bytes(file.read(0, 8).tobytes(), "little")
    weights = []
    for name, dtype, shape in entries:
        if dtype not in _FORMATS:
            raise BraidError(f"{path}: the tensor {name} has the type {dtype}; supported are {', '.join(_FORMATS)}")
        weights.append(file.weight(name, _FORMATS[dtype], shape, offset))
        offset += weights[-1].num_bytes
    return weights
