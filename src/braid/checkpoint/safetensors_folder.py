"""Folders as transformers saves them."""

from pathlib import Path

from safetensors import SafetensorError, safe_open

from braid.checkpoint.config import Config, read_config
from braid.checkpoint.formats import BF16, F16, F32
from braid.checkpoint.store import WeightStore
from braid.checkpoint.weight import TensorFile, Weight
from braid.errors import BraidError

INDEX = "model.safetensors.index.json"
_FORMATS = {format.name: format for format in (F32, F16, BF16)}

_RESPELLINGS = {  # by model type: the end of the name that models use, and the end that is stored
    "granitemoe": {
        "mlp.gate.weight": "block_sparse_moe.router.layer.weight",
        "mlp.experts.gate_up_proj": "block_sparse_moe.input_linear.weight",
        "mlp.experts.down_proj": "block_sparse_moe.output_linear.weight",
    },
}


def open_folder(folder: Path, named: Path | None) -> tuple[Config, WeightStore]:
    """`named` is a file in the folder that the user pointed at."""
    config = read_config(folder / "config.json")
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
    respellings = _RESPELLINGS.get(config.text("model_type"), {})

    def stored_name(name: str) -> str:
        for used, stored in respellings.items():
            if name.endswith(used):
                return name.removesuffix(used) + stored
        return name

    return config, WeightStore(str(folder), tensors, stored_name)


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
