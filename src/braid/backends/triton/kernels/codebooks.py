"""The formats that stay in the file's layout. Each weight is found by itself, which is general and slow."""

import triton.language as tl

from braid.backends.triton.kernels import jit
from braid.backends.triton.kernels.numbers import from_half


@jit
def _byte(at: tl.tensor) -> tl.tensor:
    return tl.load(at).to(tl.int32)


@jit
def _short(at: tl.tensor) -> tl.tensor:
    return tl.load(at).to(tl.int32) | (tl.load(at + 1).to(tl.int32) << 8)


@jit
def _item(at: tl.tensor, index: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Of an array of numbers that are up to a byte wide."""
    return (tl.load(at + index * BITS // 8).to(tl.int32) >> (index * BITS % 8)) & ((1 << BITS) - 1)


@jit
def _sign(seven: tl.tensor, place: tl.tensor) -> tl.tensor:
    """Of eight weights, an even number are negative."""
    parity = seven ^ (seven >> 4)
    parity = parity ^ (parity >> 2)
    return 1 - 2 * (((seven | (((parity ^ (parity >> 1)) & 1) << 7)) >> place) & 1)


@jit
def decode_blocks(rows: tl.tensor, columns: tl.tensor, table: tl.tensor, E: tl.constexpr) -> tl.tensor:
    """csrc/formats/codebooks.h draws the blocks. j counts a block's weights."""
    block, j = rows + columns // E.group * E.block_bytes, columns % E.group
    group, eighth = j // 32, j // 8
    d = from_half(_short(block + (E.block_bytes - 2 if E.name == "TQ1_0" or E.name == "TQ2_0" else 0)))
    if E.name == "IQ4_NL":
        value = tl.load(table + ((_byte(block + 2 + j % 16) >> (j // 16 * 4)) & 15))
    elif E.name == "IQ4_XS":
        scale = (_item(block + 4, group, 4) | (_item(block + 2, group, 2) << 4)) - 32
        value = scale * tl.load(table + ((_byte(block + 8 + 16 * group + j % 16) >> (j // 16 % 2 * 4)) & 15))
    elif E.name == "TQ2_0":
        value = ((_byte(block + j // 128 * 32 + j % 32) >> (group % 4 * 2)) & 3) - 1
    elif E.name == "TQ1_0":
        place = tl.where(j < 160, j % 32, tl.where(j < 240, 32 + j % 16, 48 + j % 4))
        digit = tl.where(j < 160, group, tl.where(j < 240, j // 16 - 10, j // 4 - 60))
        value = ((((_byte(block + place) * tl.load(table + digit).to(tl.int32)) & 255) * 3) >> 8) - 1
    elif E.name == "IQ2_XXS" or E.name == "IQ3_XXS":
        if E.name == "IQ2_XXS":
            extras = block + 6 + 8 * group
            value = 0.25 * tl.load(table + 8 * _byte(block + 2 + 8 * group + eighth % 4) + j % 8)
        else:
            extras = block + 66 + 4 * group
            value = 0.5 * tl.load(table + 4 * _byte(block + 2 + j // 4) + j % 4)
        word = _short(extras) | (_short(extras + 2) << 16)
        value *= (0.5 + ((word >> 28) & 15)) * _sign((word >> (eighth % 4 * 7)) & 127, j % 8)
    elif E.name == "IQ2_XS":
        code = _short(block + 2 + 2 * eighth)
        value = tl.load(table + 8 * (code & 511) + j % 8) * _sign(code >> 9, j % 8)
        value *= 0.25 * (0.5 + _item(block + 66, j // 16, 4))
    elif E.name == "IQ2_S":
        value = tl.load(table + 8 * (_byte(block + 2 + eighth) | (_item(block + 66, eighth, 2) << 8)) + j % 8)
        value *= 0.25 * (0.5 + _item(block + 74, j // 16, 4)) * (1 - 2 * _item(block + 34, j, 1))
    elif E.name == "IQ3_S":
        value = tl.load(table + 4 * (_byte(block + 2 + j // 4) | (_item(block + 66, j // 4, 1) << 8)) + j % 4)
        value *= (1 + 2 * _item(block + 106, group, 4)) * (1 - 2 * _item(block + 74, j, 1))
    elif E.name == "IQ1_S":
        extras = _short(block + 34 + 2 * group)
        code = _byte(block + 2 + eighth) | (((extras >> (eighth % 4 * 3)) & 7) << 8)
        value = (tl.load(table + 8 * code + j % 8) + 0.125 - 0.25 * (extras >> 15)) * (1 + 2 * ((extras >> 12) & 7))
    else:
        tl.static_assert(E.name == "IQ1_M")
        extras = _item(block + 32, eighth, 4)
        d = from_half(
            (_byte(block + 49) >> 4)
            | (_byte(block + 51) & 0xF0)
            | ((_byte(block + 53) & 0xF0) << 4)
            | ((_byte(block + 55) & 0xF0) << 8)
        )
        value = tl.load(table + 8 * (_byte(block + eighth) | ((extras & 7) << 8)) + j % 8) + 0.125
        value = (value - 0.25 * (extras >> 3)) * (1 + 2 * ((_short(block + 48 + j // 64 * 2) >> (j // 16 % 4 * 3)) & 7))
    return d * value
