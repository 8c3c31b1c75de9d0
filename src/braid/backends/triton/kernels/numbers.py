"""Small floats by their bits, which works on every GPU and in the interpreter."""

import triton.language as tl

from braid.backends.triton.kernels import IS_INTERPRETED, jit

_INTERPRETED = tl.constexpr(IS_INTERPRETED)


@jit
def narrow(x: tl.tensor) -> tl.tensor:
    """To bfloat16. The interpreter cannot multiply those, so there the rounded number stays a float32."""
    if _INTERPRETED:
        bits = x.to(tl.int32, bitcast=True)
        result = ((bits + 0x7FFF + ((bits >> 16) & 1)) & -65536).to(tl.float32, bitcast=True)
    else:
        result = x.to(tl.bfloat16)
    return result


@jit
def from_half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@jit
def from_e4m3(codes: tl.tensor) -> tl.tensor:
    return from_half(((codes & 0x80) << 8) | ((codes & 0x7F) << 7)) * 256.0


@jit
def from_e2m1(codes: tl.tensor) -> tl.tensor:
    return from_half(((codes & 8) << 12) | ((codes & 7) << 9)) * 16384.0


@jit
def to_e4m3(x: tl.tensor) -> tl.tensor:
    """The nearest code, or the largest finite one."""
    size = tl.minimum(tl.abs(x), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = (bits - (120 << 23) + 0x7FFFF + ((bits >> 20) & 1)) >> 20
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15  # the sum is rounded to a multiple of 2^-9
    return tl.where(size < 0.015625, subnormal, normal) | tl.where(x < 0, 128, 0)
