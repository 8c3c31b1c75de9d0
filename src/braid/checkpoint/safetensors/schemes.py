"""What a quantization config says of each layer, by the layer's stored name.

The tensors outrank the config: tools declare layers quantized and save them plain, and write patterns that catch more
than they meant to. A scheme therefore only supplies what shapes cannot tell, and checks the layers that are packed.
"""

import math
import re
import reprlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from braid.checkpoint.config import Config
from braid.core import validation as check
from braid.errors import BraidError

SUPPORTED = (
    "GPTQ, AWQ, AutoRound and compressed-tensors integers of 2, 3, 4 or 8 bits, "
    "FP8 (E4M3) per tensor, channel or block, MXFP8, MXFP4, and GGUF"
)


@dataclass(frozen=True)
class Scheme:
    """None stands for what the config leaves open."""

    bits: int | None = None
    group: int | None = None  # columns under one scale; -1 for all
    block_rows: int = 128  # rows under one scale, where FP8 scales are fewer than rows
    is_float: bool | None = None
    is_awq: bool | None = None
    zero_shift: int = 0  # what the stored zeros lack


Schemes = Callable[[str], Scheme]

_PATTERN_SECONDS, _MAX_REPEATS = 1.0, 1000


def _matches(method: str, pattern: str, layer: str, config: Config) -> bool:
    """A pattern comes from a file, so its time is limited, and so are its repeats, which are unrolled in memory."""
    import regex

    name = f"{config.source}: {reprlib.repr(pattern)}"
    if (
        "{" in pattern
        and math.prod(int(count[:9]) or 1 for count in re.findall(r"\{\s*0*(\d+)", pattern)) > _MAX_REPEATS
    ):
        raise BraidError(f"{name} is not a valid pattern (it has more than {_MAX_REPEATS} repeats)")
    try:
        return bool(getattr(regex, method)(pattern, layer, timeout=_PATTERN_SECONDS))
    except Exception as error:  # the library has errors of many kinds
        raise BraidError(f"{name} is not a valid pattern ({error})") from None


def _names(config: Config, *keys: str) -> list[str]:
    """From the first key that is there: a list, lists of lists, or a string with commas."""
    pending, names = [config.values[key] for key in keys if key in config][:1], []
    while pending:
        if isinstance(item := pending.pop(), list):
            pending += item
        else:
            names += [name.strip() for name in check.text(f"{config.source}: {keys[0]}", item).split(",")]
    return [name for name in names if name]


def _sizes(base: Scheme, config: Config, group_key: str = "group_size") -> Scheme:
    """A group of two numbers is a block."""
    if isinstance(config.values.get(group_key), list):
        rows, group = (
            check.integer(f"{config.source}: {group_key}", each, 1) for each in config.items(group_key, int, 2)
        )
        return replace(base, group=group, block_rows=rows)
    return replace(base, group=config.integer(group_key, low=-1) or -1) if group_key in config else base


def _auto_round(config: Config) -> Schemes:
    packing = config.text("packing_format", config.text("backend", "auto_round:auto_gptq"))
    is_gptq = "gptq" in packing and "gptqmodel" not in packing
    base = Scheme(is_awq="awq" in packing, zero_shift=int(is_gptq))
    extra, blocks = config.section("extra_config"), _names(config, "block_name_to_quantize", "to_quant_block_names")
    patterns = [key for key in extra.values if re.search(r"[*+?^$()\[\]{}|\\]", key)]

    def scheme(layer: str) -> Scheme:
        components = layer.split(".")
        endings = (".".join(components[start:]) for start in range(len(components)))
        # A key that starts like a whole name is one: it must not catch another stage's layer by its ending.
        named = (each for each in endings if each in extra and (each == layer or not each.startswith("model.")))
        key = next(named, None) or next((each for each in patterns if _matches("search", each, layer, extra)), None)
        if key is None and not (
            any(f"{layer}.".startswith(f"{each.rstrip('.')}.") for each in blocks)
            if blocks
            else components[-1] != "lm_head"
        ):
            return base
        own = extra.section(key).with_defaults(**config.values) if key else config
        if (bits := own.integer("bits")) >= 16:
            return base
        _refuse_transforms(own, layer)
        kind = own.text("data_type", "int")
        if not re.search(r"^int|mx_fp|^fp8?($|_)|float8", kind) or "e5m2" in kind or kind.endswith("_dq"):
            raise BraidError(f"{config.source}: {layer} has the data_type {kind}; supported are {SUPPORTED}")
        return _sizes(replace(base, bits=bits, is_float=not kind.startswith("int")), own)

    return scheme


def _gptq(config: Config) -> Schemes:
    layout = config.choice("checkpoint_format", ("gptq", "gptq_v2"), config.text("format", "gptq"))
    base, dynamic = Scheme(is_awq=False, zero_shift=int(layout == "gptq")), config.section("dynamic")

    def scheme(layer: str) -> Scheme:
        key = next(
            (each for each in dynamic.values if _matches("match", re.sub("^[+-]:", "", each), layer, dynamic)), ""
        )
        if key.startswith("-:"):
            return base
        own = dynamic.section(key).with_defaults(**config.values)
        return _sizes(replace(base, bits=own.integer("bits"), is_float=False), own)

    return scheme


def _awq(config: Config) -> Schemes:
    config = config.with_defaults(bits=config.values.get("w_bit"), group_size=config.values.get("q_group_size"))
    check.choice(f"{config.source}: AWQ's version", config.text("version", "gemm").lower(), ("gemm",))
    own = _sizes(Scheme(bits=config.integer("bits", 4), is_float=False, is_awq=True), config)
    return lambda layer: own


def _fp8(config: Config) -> Schemes:
    check.choice(
        f"{config.source}: fmt", config.text("fmt", "e4m3").removeprefix("float8_").removesuffix("fn"), ("e4m3",)
    )
    own = _sizes(Scheme(bits=8, is_float=True), config, "weight_block_size")
    experts_differ = config.text("store_dtype", "") == "mxfp4"
    return lambda layer: Scheme(is_float=True) if experts_differ and ".experts." in layer else own


def _compressed_tensors(config: Config) -> Schemes:
    if config.section("sparsity_config").text("format", "dense") != "dense":
        raise BraidError(f"{config.source}: sparse compression is not supported; supported are {SUPPORTED}")
    groups = config.section("config_groups")
    targets: dict[str, Config] = {}
    for group in map(groups.section, groups.values):
        targets = dict.fromkeys(group.items("targets", str), group.section("weights")) | targets
    ignored = dict.fromkeys(config.with_defaults(ignore=[]).items("ignore", str))

    def finder(names: Iterable[str]) -> Callable[[str], str | None]:
        known, patterns = set(names), [name for name in names if name.startswith("re:")]
        return lambda layer: (
            layer
            if layer in known
            else next((each for each in patterns if _matches("match", each[3:], layer, config)), None)
        )

    find_ignored, find_target = finder(ignored), finder(targets)

    def scheme(layer: str) -> Scheme:
        own = targets.get(find_target(layer) or ("Embedding" if layer.endswith("embed_tokens") else "Linear"))
        if own is None or not own.values or find_ignored(layer):
            return Scheme()
        base = Scheme(bits=own.integer("num_bits", 8), is_float=own.choice("type", ("int", "float"), "int") == "float")
        strategy = own.text("strategy", "group" if own.integer("group_size", -1, low=-1) > 0 else "channel")
        if strategy in ("tensor", "channel"):
            return replace(base, group=-1)
        return _sizes(base, own, "block_structure" if strategy == "block" else "group_size")

    return scheme


def _refuse_transforms(config: Config, layer: str) -> None:
    for key in ("rotation_config", "transform_config", "hadamard_config"):
        if config.values.get(key):
            raise BraidError(f"{config.source}: {layer} has a {key}, which is not supported; supported are {SUPPORTED}")


_METHODS: dict[str, Callable[[Config], Schemes]] = {
    "auto-round": _auto_round,
    "gptq": _gptq,
    "awq": _awq,
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
}


def read_schemes(config: Config, example: str) -> Schemes:
    """`example` is a quantized layer, for errors that hold for all."""
    if not config.values:
        return lambda layer: Scheme()
    method = config.text("quant_method", "unnamed").lower().removeprefix("intel/").replace("_", "-")
    if method not in _METHODS:
        raise BraidError(f"{config.source}: {example} has {method} quantization; supported are {SUPPORTED}")
    _refuse_transforms(config, example)
    try:
        return _METHODS[method](config)
    except BraidError as error:
        raise BraidError(f"cannot load {example}: {error}") from None
