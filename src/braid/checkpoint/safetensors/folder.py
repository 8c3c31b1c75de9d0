"""Folders as transformers saves them."""

import functools
import logging
import math
import re
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open

from braid.checkpoint.config import Config, read_config
from braid.checkpoint.files import UNFINISHED
from braid.checkpoint.formats import BF16, F16, F32, Format
from braid.checkpoint.safetensors.index import EssentialAmong, WeightFiles, choose_files, declared_files
from braid.checkpoint.safetensors.quantized import FindScaleRows, gather_layers
from braid.checkpoint.safetensors.schemes import SUPPORTED
from braid.checkpoint.safetensors.table import Entry, TensorTable, TensorType
from braid.checkpoint.store import Stored, WeightStore
from braid.checkpoint.weight import TensorFile
from braid.errors import BraidError

logger = logging.getLogger("braid")

# Older tools keep their config in a file of its own, and may leave the method to be told from the file's name.
_METHOD_BY_FILE = {"quantization_config.json": None, "quantize_config.json": "gptq", "quant_config.json": "awq"}
QUANTIZATION_FILES = tuple(_METHOD_BY_FILE)

LENGTH_BYTES = 8  # a file begins with the length of its header

_BUFFER = re.compile(r"rotary_emb\.(\w*inv_freq|cos_cached|sin_cached)$")  # old exports saved what the config defines


def read_folder(
    folder: Path,
    config: Config,
    named: Path | None,
    find_scale_rows: FindScaleRows,
    *,
    essential_among: EssentialAmong = list,
) -> Mapping[str, Stored]:
    """Reads the headers of a folder's weight files. `named` is a file in the folder that the user pointed at."""
    declared = None if named else declared_files(folder, config)
    table = _read_table(declared or choose_files(folder, named, essential_among))
    return gather_layers(str(folder), _with_quantization(folder, config), table, find_scale_rows)


def assume_weights(config: Config) -> WeightStore:
    """Returns a store for a config with no weights beside it.

    Scales, and layers that stay unquantized, are not counted.
    """
    quantization = config.section("quantization_config")
    if quantization.values:
        bits = quantization.integer("bits", 8, high=32)
        method = quantization.text("quant_method", "quantized")
        format = Format(f"{method} {bits}-bit", block_weights=8, block_bytes=bits)
    else:
        dtype = config.text("dtype", config.text("torch_dtype", "bfloat16"))
        format = {"float32": F32, "float16": F16}.get(dtype, BF16)
    return WeightStore(config.source, tensors={}, stored_name=lambda name: name, other_parts={}, assumed=format)


def _with_quantization(folder: Path, config: Config) -> Config:
    """Returns the config with a `quantization_config` from a file beside it, unless it has its own."""
    if "quantization_config" in config:
        return config
    for name, method in _METHOD_BY_FILE.items():
        if (folder / name).exists():
            quantization = read_config(folder / name).with_defaults(quant_method=method)
            return config.with_defaults(quantization_config=quantization.values)
    return config


def _read_table(files: WeightFiles) -> TensorTable:
    entries: dict[str, Entry] = {}
    for path in files.required:
        for name, entry in _read_header(path).items():
            if name in entries and name not in files.listed:
                raise BraidError(f"{path}: the tensor {name} is in another file too")
            if name not in entries or path.name == Path(files.listed[name]).name:
                entries[name] = entry
    for path in files.optional:
        try:
            further = _read_header(path)
        except BraidError as error:
            logger.warning("leaving out a file: %s", error)
            continue
        is_listed = path.name in files.listed.values()
        if is_listed or entries.keys().isdisjoint(further):
            entries |= {name: entry for name, entry in further.items() if name not in entries}
        else:
            logger.warning("leaving out %s, whose tensors are in another file too", path)
    return TensorTable({name: entry for name, entry in entries.items() if not _BUFFER.search(name)})


def _read_header(path: Path) -> dict[str, Entry]:
    """Returns a file's tensors in the order in which they are stored."""
    file = TensorFile(path)
    types = {}
    try:
        with safe_open(path, "numpy") as header:
            for name in header.offset_keys():
                tensor = header.get_slice(name)
                types[name] = (tensor.get_dtype(), tuple(tensor.get_shape()))
    except (SafetensorError, OSError) as error:
        raise BraidError(f"{path} is truncated ({UNFINISHED}) or is not a safetensors file ({error})") from None

    # The library has checked that the tensors follow the header and each other with no gaps.
    offset = LENGTH_BYTES + int.from_bytes(file.read(0, LENGTH_BYTES).tobytes(), "little")
    entries = {}
    for name, (dtype, shape) in types.items():
        tensor_type = _tensor_type(dtype, shape)
        if tensor_type is None:
            raise BraidError(f"{path}: the tensor {name} has the type {dtype}; supported are {SUPPORTED}")
        entries[name] = Entry(file, offset, tensor_type)
        offset += math.prod(shape) * tensor_type.format.block_bytes
    return entries


@functools.lru_cache(maxsize=1024)
def _tensor_type(dtype: str, shape: tuple[int, ...]) -> TensorType | None:
    """Returns one object for all tensors of a type and shape, or None if a number does not fill whole bytes."""
    width = re.search(r"\d+", dtype)
    bits = int(width[0]) if width else 8  # BOOL has no width in its name
    if bits % 8:
        return None
    return TensorType(Format(dtype, block_weights=1, block_bytes=bits // 8), shape)
