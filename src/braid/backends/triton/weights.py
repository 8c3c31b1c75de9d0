"""Matrices as the kernels read them: still quantized, with each row's codes and scales in planes of their own."""

import functools
import math
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from braid.backends.triton.planes import RECIPES, Planes, pack, unpack
from braid.checkpoint import Weight
from braid.checkpoint.formats import FLOATS, Format
from braid.errors import BraidError

_AS_STORED = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS", "TQ1_0", "TQ2_0")
_CHUNK_WEIGHTS = 2**24  # read at a time


@dataclass(frozen=True)
class Encoding:
    """A row is floats, blocks as stored, or planes that start at multiples of 16 bytes. After the rows come the order
    of the columns, as int32, and the bias, as float32, if there are any."""

    name: str
    width: int
    row_bytes: int
    block_bytes: int = 0  # if blocks are as stored
    low: int = 0  # the bits of a code in the first plane, and in the second
    high: int = 0
    zero: int = 0
    group: int = 0  # weights under one scale
    unit: int = 0  # weights that are scaled alike, at most 32
    scale_type: str = ""
    # Where the fields of `Planes` are; 0 for none.
    high_at: int = 0
    scales_at: int = 0
    factors_at: int = 0
    offsets_at: int = 0
    offset_factors_at: int = 0
    zeros_at: int = 0
    is_ordered: bool = False
    has_bias: bool = False


def _aligned(size: int) -> int:
    return size + -size % 16


def _planes(format: Format, width: int, rows: Tensor, order: Tensor | None = None) -> list[Tensor]:
    """In the order of an encoding's fields, each [rows, bytes]."""
    bits = 8 * format.block_bytes // format.block_weights if format.scale else RECIPES[format.name].bits
    if format.scale:
        sizes = [format.num_block_bytes(width), format.num_groups(width) * format.scale.block_bytes]
        stream, scales, zeros = rows.tensor_split(list(accumulate(sizes)), 1)
        if bits == 3:
            ones = unpack(stream, 1).unflatten(1, (-1, 3))
            codes = ones[..., 0] | ones[..., 1] << 1 | ones[..., 2] << 2
        else:
            codes = unpack(stream, bits)
        planes = Planes(codes if order is None else codes[:, order], scales, zeros=zeros)
    else:
        planes = RECIPES[format.name].take_apart(rows.unflatten(1, (-1, format.block_bytes)))
    codes, low, nothing = planes.codes.flatten(1), _low_bits(bits), rows[:, :0]
    others = [nothing if plane is None else plane.flatten(1) for plane in planes[1:]]
    return [pack(codes, low), pack(codes >> low, bits - low) if bits > low else nothing, *others]


def _low_bits(bits: int) -> int:
    return 1 << bits.bit_length() - 1


@functools.cache
def encoding_of(format: Format, width: int) -> Encoding:
    size = format.num_bytes(width)
    if format in FLOATS:
        return Encoding(format.name, width, _aligned(size))
    if format.name in _AS_STORED:
        return Encoding(format.name, width, _aligned(size), format.block_bytes, group=format.block_weights)
    if format.scale:
        name, scale_type, zero = format.name, format.scale.name, 0
        bits, group = 8 * format.block_bytes // format.block_weights, format.group if format.group < width else 2**24
        unit = math.gcd(group, 32)
    elif format.name in RECIPES:
        name, scale_type = ("FP4", "E8M0") if format.name == "MXFP4" else (format.name, "F16")
        (_, bits, zero, unit), group = RECIPES[format.name], format.block_weights
    else:
        raise BraidError(f"the triton backend has no kernel for the type {format}")
    sizes = [plane.shape[1] for plane in _planes(format, width, torch.zeros(1, size, dtype=torch.uint8))]
    *starts, end = accumulate(map(_aligned, sizes))
    places, low = [start if size else 0 for start, size in zip(starts, sizes[1:], strict=True)], _low_bits(bits)
    return Encoding(name, width, end, 0, low, bits - low, zero, group, unit, scale_type, *places)  # type: ignore[arg-type]


@functools.cache
def _table(name: str, device: torch.device) -> Tensor:
    """What decoding blocks as stored looks up."""
    if name not in _AS_STORED:
        return torch.zeros(1, device=device)
    if name.startswith("TQ"):
        return torch.tensor([1.0, 3, 9, 27, 81], device=device)
    import gguf.quants

    if name.startswith("IQ4"):
        return torch.tensor(gguf.quants.IQ4_NL.kvalues, dtype=torch.float32, device=device)
    getattr(gguf.quants, name).init_grid()
    return torch.tensor(getattr(gguf.quants, name).grid.ravel(), dtype=torch.float32, device=device)


class Matrix:
    def __init__(self, weight: Weight, bias: Weight | None, device: torch.device) -> None:
        groups, self.height = weight.groups(), weight.num_rows
        encoding = encoding_of(weight.format, weight.num_columns)
        self.encoding = replace(encoding, is_ordered=groups is not None, has_bias=bias is not None)
        self.table, size = _table(encoding.name, device), self.height * encoding.row_bytes
        extra_bytes = 4 * (encoding.width * self.encoding.is_ordered + self.height * self.encoding.has_bias)
        self.data = torch.zeros(size + extra_bytes, dtype=torch.uint8, device=device)
        self.rows = self.data[:size].view(self.height, -1)
        self._fill(weight, bias)

    def _fill(self, weight: Weight, bias: Weight | None) -> None:
        device, groups = self.data.device, weight.groups()
        order = None if groups is None else torch.from_numpy(np.argsort(groups, kind="stable")).to(device)
        for start in range(0, self.height, step := -(-_CHUNK_WEIGHTS // weight.num_columns)):
            stored = np.require(weight.read(start, min(start + step, self.height)), requirements=["C", "W"])
            rows, at = torch.from_numpy(stored).to(device), 0
            for plane in _planes(weight.format, weight.num_columns, rows, order) if self.encoding.low else [rows]:
                self.rows[start : start + step, at : at + plane.shape[1]] = plane
                at += _aligned(plane.shape[1])
        extras = [] if order is None else [order.int()]
        extras += [torch.from_numpy(bias.to_floats()).to(device)] if bias else []
        if extras:
            self.data[self.rows.numel() :] = torch.cat([each.flatten().view(torch.uint8) for each in extras])
