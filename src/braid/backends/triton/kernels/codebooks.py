"""Decodes the formats that stay in the file's layout. Each weight is found by itself, which is general and slow.

Each format has a function of `block`, the address of a weight's block, and `j`, the weight's number within it. It
returns the weight without the block's float16 scale `d`. A *group* is 32 weights, and an *octet* is 8. The literal
offsets are those of the fields in the function's diagram. csrc/formats decodes the same blocks for the CPU.
"""

import triton.language as tl

from braid.backends.triton.kernels import jit
from braid.backends.triton.kernels.numbers import from_half


@jit
def _byte(address: tl.tensor) -> tl.tensor:
    return tl.load(address).to(tl.int32)


@jit
def _short(address: tl.tensor) -> tl.tensor:
    """Reads 16 little-endian bits, which need not be aligned."""
    return tl.load(address).to(tl.int32) | (tl.load(address + 1).to(tl.int32) << 8)


@jit
def _item(array: tl.tensor, index: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Reads one item of a packed array of numbers that are up to a byte wide."""
    return (tl.load(array + index * BITS // 8).to(tl.int32) >> (index * BITS % 8)) & ((1 << BITS) - 1)


@jit
def _sign(seven_bits: tl.tensor, place: tl.tensor) -> tl.tensor:
    """Returns 1 or -1 for a place in an octet. The eighth sign bit is the one that makes the negative ones even."""
    parity = seven_bits ^ (seven_bits >> 4)
    parity = parity ^ (parity >> 2)
    parity = (parity ^ (parity >> 1)) & 1
    eight_bits = seven_bits | (parity << 7)
    return 1 - 2 * ((eight_bits >> place) & 1)


@jit
def _iq4_nl(block: tl.tensor, j: tl.tensor, table: tl.tensor) -> tl.tensor:
    """| d | 16 bytes of nibbles |"""
    code = (_byte(block + 2 + j % 16) >> (j // 16 * 4)) & 15
    return tl.load(table + code)


@jit
def _iq4_xs(block: tl.tensor, j: tl.tensor, table: tl.tensor) -> tl.tensor:
    """| d | the top 2 bits of 8 scales | their low nibbles | for each group, 16 bytes of nibbles |"""
    group = j // 32
    scale = (_item(block + 4, group, BITS=4) | (_item(block + 2, group, BITS=2) << 4)) - 32
    code = (_byte(block + 8 + 16 * group + j % 16) >> (j // 16 % 2 * 4)) & 15
    return scale * tl.load(table + code)


@jit
def _tq2_0(block: tl.tensor, j: tl.tensor) -> tl.tensor:
    """| 2 runs of 32 bytes, each with the 2-bit codes of 4 groups | d |"""
    group = j // 32
    code = (_byte(block + j // 128 * 32 + j % 32) >> (group % 4 * 2)) & 3
    return code - 1


@jit
def _tq1_0(block: tl.tensor, j: tl.tensor, powers_of_three: tl.tensor) -> tl.tensor:
    """| 32 bytes of 5 ternary digits | 16 bytes of 5 | 4 bytes of 4 | d |

    A byte is a fraction of 256, so a product with a power of three brings the wanted digit to its top.
    """
    place = tl.where(j < 160, j % 32, tl.where(j < 240, 32 + j % 16, 48 + j % 4))
    digit = tl.where(j < 160, j // 32, tl.where(j < 240, j // 16 - 10, j // 4 - 60))
    fraction = (_byte(block + place) * tl.load(powers_of_three + digit).to(tl.int32)) & 255
    return ((fraction * 3) >> 8) - 1


@jit
def _scale_and_sign(word_address: tl.tensor, j: tl.tensor) -> tl.tensor:
    """Returns a weight's factor from its group's word, which has 4 times 7 sign bits and then a 4-bit scale."""
    word = _short(word_address) | (_short(word_address + 2) << 16)
    octet = j // 8
    scale = 0.5 + ((word >> 28) & 15)
    return scale * _sign((word >> (octet % 4 * 7)) & 127, j % 8)


@jit
def _iq2_xxs(block: tl.tensor, j: tl.tensor, table: tl.tensor) -> tl.tensor:
    """| d | for each group, 4 index bytes and a word of signs and scale |"""
    group = j // 32
    octet = j // 8
    index = _byte(block + 2 + 8 * group + octet % 4)
    return 0.25 * tl.load(table + 8 * index + j % 8) * _scale_and_sign(block + 6 + 8 * group, j)


@jit
def _iq3_xxs(block: tl.tensor, j: tl.tensor, table: tl.tensor) -> tl.tensor:
    """| d | 64 index bytes | for each group, a word of signs and scale |"""
    group = j // 32
    index = _byte(block + 2 + j // 4)
    return 0.5 * tl.load(table + 4 * index + j % 4) * _scale_and_sign(block + 66 + 4 * group, j)


@jit
def _iq2_xs(block: tl.tensor, j: tl.tensor, table: tl.tensor) -> tl.tensor:
    """| d | for each octet, a 9-bit index and 7 sign bits | 16 scale nibbles |"""
    octet = j // 8
    code = _short(block + 2 + 2 * octet)
    level = tl.load(table + 8 * (code & 511) + j % 8) * _sign(code >> 9, j % 8)
    scale = 0.25 * (0.5 + _item(block + 66, j // 16, BITS=4))
    return level * scale


@jit
def _iq2_s(block: tl.tensor, j: tl.tensor, table: tl.tensor) -> tl.tensor:
    """| d | 32 low index bytes | 32 sign bytes | 32 pairs of top index bits | 16 scale nibbles |"""
    octet = j // 8
    index = _byte(block + 2 + octet) | (_item(block + 66, octet, BITS=2) << 8)
    scale = 0.25 * (0.5 + _item(block + 74, j // 16, BITS=4))
    sign = 1 - 2 * _item(block + 34, j, BITS=1)
    return tl.load(table + 8 * index + j % 8) * (scale * sign)


@jit
def _iq3_s(block: tl.tensor, j: tl.tensor, table: tl.tensor) -> tl.tensor:
    """| d | 64 low index bytes | 64 top index bits | 32 sign bytes | 8 scale nibbles |"""
    group = j // 32
    index = _byte(block + 2 + j // 4) | (_item(block + 66, j // 4, BITS=1) << 8)
    scale = 1 + 2 * _item(block + 106, group, BITS=4)
    sign = 1 - 2 * _item(block + 74, j, BITS=1)
    return tl.load(table + 4 * index + j % 4) * (scale * sign)


@jit
def _iq1_s(block: tl.tensor, j: tl.tensor, table: tl.tensor) -> tl.tensor:
    """| d | 32 low index bytes | for each group, 4 times 3 top index bits, a 3-bit scale and the sign of 1/8 |"""
    group = j // 32
    octet = j // 8
    extras = _short(block + 34 + 2 * group)
    index = _byte(block + 2 + octet) | (((extras >> (octet % 4 * 3)) & 7) << 8)
    level = tl.load(table + 8 * index + j % 8) + 0.125 - 0.25 * (extras >> 15)
    scale = 1 + 2 * ((extras >> 12) & 7)
    return level * scale


@jit
def _iq1_m(block: tl.tensor, j: tl.tensor, table: tl.tensor) -> tl.tensor:
    """| 32 low index bytes | 32 nibbles: 3 top index bits, the sign of 1/8 | 4 times: 4 3-bit scales, 4 bits of d |"""
    octet = j // 8
    extras = _item(block + 32, octet, BITS=4)
    index = _byte(block + octet) | ((extras & 7) << 8)
    level = tl.load(table + 8 * index + j % 8) + 0.125 - 0.25 * (extras >> 3)
    scale = 1 + 2 * ((_short(block + 48 + j // 64 * 2) >> (j // 16 % 4 * 3)) & 7)
    return level * scale


@jit
def _block_scale(block: tl.tensor, ENCODING: tl.constexpr) -> tl.tensor:
    """Returns the block's `d`."""
    if ENCODING.name == "IQ1_M":
        bits = _byte(block + 49) >> 4
        bits |= _byte(block + 51) & 0xF0
        bits |= (_byte(block + 53) & 0xF0) << 4
        bits |= (_byte(block + 55) & 0xF0) << 8
    elif ENCODING.name == "TQ1_0" or ENCODING.name == "TQ2_0":
        bits = _short(block + (ENCODING.block_bytes - 2))
    else:
        bits = _short(block)
    return from_half(bits)


@jit
def decode_blocks(rows: tl.tensor, columns: tl.tensor, table: tl.tensor, ENCODING: tl.constexpr) -> tl.tensor:
    """Returns the weights in these columns, [1, columns], of the rows at these addresses, [rows, 1]."""
    block = rows + columns // ENCODING.group_weights * ENCODING.block_bytes
    j = columns % ENCODING.group_weights
    if ENCODING.name == "IQ4_NL":
        unscaled = _iq4_nl(block, j, table)
    elif ENCODING.name == "IQ4_XS":
        unscaled = _iq4_xs(block, j, table)
    elif ENCODING.name == "TQ2_0":
        unscaled = _tq2_0(block, j)
    elif ENCODING.name == "TQ1_0":
        unscaled = _tq1_0(block, j, table)
    elif ENCODING.name == "IQ2_XXS":
        unscaled = _iq2_xxs(block, j, table)
    elif ENCODING.name == "IQ3_XXS":
        unscaled = _iq3_xxs(block, j, table)
    elif ENCODING.name == "IQ2_XS":
        unscaled = _iq2_xs(block, j, table)
    elif ENCODING.name == "IQ2_S":
        unscaled = _iq2_s(block, j, table)
    elif ENCODING.name == "IQ3_S":
        unscaled = _iq3_s(block, j, table)
    elif ENCODING.name == "IQ1_S":
        unscaled = _iq1_s(block, j, table)
    else:
        tl.static_assert(ENCODING.name == "IQ1_M")
        unscaled = _iq1_m(block, j, table)
    return _block_scale(block, ENCODING) * unscaled
