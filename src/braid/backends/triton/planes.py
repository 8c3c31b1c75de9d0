"""Takes GGUF's blocks apart, on the device. csrc/formats draws them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Planes(NamedTuple):
    """weight = scale * factor * (code - zero) - offset * offset_factor. All are bytes, [..., bytes of one block]."""

    codes: Tensor  # one a byte
    scales: Tensor
    factors: Tensor | None = None
    offsets: Tensor | None = None
    offset_factors: Tensor | None = None
    zeros: Tensor | None = None


def unpack(data: Tensor, bits: int, run: int = 1) -> Tensor:
    """Each run of bytes gives all their lowest fields, then all their next ones, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)[:, None]
    return torch.flatten(data.unflatten(-1, (-1, 1, run)) >> shifts & (2**bits - 1), -3)


def pack(codes: Tensor, bits: int) -> Tensor:
    """As a little-endian bit stream."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=codes.device)
    return torch.sum((codes & (2**bits - 1)).unflatten(-1, (-1, 8 // bits)) << shifts, -1, dtype=torch.uint8)


def _small(block: Tensor, has_minimum: bool, has_fifth: bool) -> Planes:
    codes = unpack(block[..., -16:], 4, 16) | (unpack(block[..., -20:-16], 1) << 4 if has_fifth else 0)
    negated = torch.cat([block[..., 2:3], block[..., 3:4] ^ 0x80], -1) if has_minimum else None
    return Planes(codes, block[..., :2], offsets=negated)


def _q2_k(block: Tensor) -> Planes:
    both = block[..., :16]
    return Planes(unpack(block[..., 16:80], 2, 32), block[..., 80:82], both & 15, block[..., 82:], both >> 4)


def _q3_k(block: Tensor) -> Planes:
    codes = unpack(block[..., 32:96], 2, 32) | unpack(block[..., :32], 1, 32) << 2
    factors = unpack(block[..., 96:104], 4, 8) | unpack(block[..., 104:108], 2, 4) << 4
    return Planes(codes, block[..., 108:], factors - 32)


def _q4_or_5_k(block: Tensor) -> Planes:
    codes = unpack(block[..., -128:], 4, 32) | (unpack(block[..., 16:48], 1, 32) << 4 if block.shape[-1] > 144 else 0)
    early, late = block[..., 4:12], unpack(block[..., 12:16], 4, 4)
    both = torch.cat([each.unflatten(-1, (2, 4)) for each in (early & 63, late | early >> 6 << 4)], -1)
    return Planes(codes, block[..., :2], both[..., 0, :], block[..., 2:4], both[..., 1, :])


def _q6_k(block: Tensor) -> Planes:
    codes = unpack(block[..., :128], 4, 64) | unpack(block[..., 128:192], 2, 32) << 4
    return Planes(codes, block[..., 208:], block[..., 192:208])


class Recipe(NamedTuple):
    take_apart: Callable[[Tensor], Planes]
    bits: int
    zero: int = 0
    unit: int = 32  # weights under one factor


RECIPES = {
    "Q4_0": Recipe(lambda block: _small(block, False, False), 4, 8),
    "Q4_1": Recipe(lambda block: _small(block, True, False), 4),
    "Q5_0": Recipe(lambda block: _small(block, False, True), 5, 16),
    "Q5_1": Recipe(lambda block: _small(block, True, True), 5),
    "Q8_0": Recipe(lambda block: Planes(block[..., 2:] ^ 0x80, block[..., :2]), 8, 128),
    "MXFP4": Recipe(lambda block: Planes(unpack(block[..., 1:], 4, 16), block[..., :1]), 4),
    "Q2_K": Recipe(_q2_k, 2, unit=16),
    "Q3_K": Recipe(_q3_k, 3, 4, 16),
    "Q4_K": Recipe(_q4_or_5_k, 4),
    "Q5_K": Recipe(_q4_or_5_k, 5),
    "Q6_K": Recipe(_q6_k, 6, 32, 16),
}
