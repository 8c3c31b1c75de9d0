"""Products that decode their weights in registers. `E` is a weights.Encoding."""

import triton.language as tl

from braid.backends.triton.kernels import jit
from braid.backends.triton.kernels.codebooks import decode_blocks
from braid.backends.triton.kernels.numbers import from_e2m1, from_e4m3, narrow


@jit
def _codes(rows: tl.tensor, first: tl.tensor, BITS: tl.constexpr, WIDTH: tl.constexpr, K: tl.constexpr) -> tl.tensor:
    PER_WORD: tl.constexpr = 32 // BITS
    words = (first // PER_WORD + tl.arange(0, K // PER_WORD))[None, :]
    packed = tl.load(rows.to(tl.pointer_type(tl.int32)) + words, words < (WIDTH + PER_WORD - 1) // PER_WORD, 0)
    codes = (packed[:, :, None] >> (tl.arange(0, PER_WORD) * BITS)[None, None, :]) & ((1 << BITS) - 1)
    return tl.reshape(codes, (rows.shape[0], K))


@jit
def _floats(rows: tl.tensor, index: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    if TYPE == "F32":
        values = tl.load(rows.to(tl.pointer_type(tl.float32)) + index)
    elif TYPE == "F16":
        values = tl.load(rows.to(tl.pointer_type(tl.float16)) + index).to(tl.float32)
    elif TYPE == "BF16":
        values = (tl.load(rows.to(tl.pointer_type(tl.int16)) + index).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        values = (tl.load(rows + index).to(tl.int32) << 23).to(tl.float32, bitcast=True)  # E8M0
    return values


@jit
def decode(rows: tl.tensor, first: tl.tensor, table: tl.tensor, E: tl.constexpr, K: tl.constexpr) -> tl.tensor:
    """K columns of the rows at these addresses, [rows, 1]. Past the last column they are any finite numbers."""
    columns = (first + tl.arange(0, K))[None, :]
    if E.width % K:
        columns = tl.minimum(columns, E.width - 1)
    if E.block_bytes:
        weights = decode_blocks(rows, columns, table, E)
    elif E.low == 0:
        weights = _floats(rows, columns, E.name)
    else:
        codes = _codes(rows, first, E.low, E.width, K)
        if E.high:
            codes |= _codes(rows + E.high_at, first, E.high, E.width, K) << E.low
        if E.name == "FP8":
            values = from_e4m3(codes)
        elif E.name == "FP4":
            values = from_e2m1(codes)
        else:
            values = (codes - E.zero).to(tl.float32)
        units = tl.minimum(first // E.unit + tl.arange(0, K // E.unit), (E.width - 1) // E.unit)[None, :]
        groups = units * E.unit // E.group
        scales = _floats(rows + E.scales_at, groups, E.scale_type)
        if E.factors_at:
            scales *= tl.load(rows + E.factors_at + units).to(tl.int8, bitcast=True).to(tl.float32)
        values = tl.reshape(values, (rows.shape[0], K // E.unit, E.unit)) * scales[:, :, None]
        if E.zeros_at:
            values -= (scales * tl.load(rows + E.zeros_at + groups).to(tl.float32))[:, :, None]
        if E.offsets_at:
            offsets = _floats(rows + E.offsets_at, groups, "F16")
            if E.offset_factors_at:
                offsets *= tl.load(rows + E.offset_factors_at + units).to(tl.float32)
            values -= offsets[:, :, None]
        weights = tl.reshape(values, (rows.shape[0], K))
    return weights


@jit
def _multiply(
    inputs: tl.tensor,
    outputs: tl.tensor,
    is_real: tl.tensor,
    matrix: tl.tensor,
    table: tl.tensor,
    height: tl.tensor,
    scale: tl.tensor,
    E: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """A tile of tokens, given as the addresses of their rows, with N of the matrix's rows."""
    numbers = tl.program_id(1) * N + tl.arange(0, N)
    rows = matrix + tl.minimum(numbers, height - 1).to(tl.int64)[:, None] * E.row_bytes
    extras = matrix + tl.cast(height, tl.int64) * E.row_bytes
    sums = tl.zeros((inputs.shape[0], N), tl.float32)
    for first in range(0, E.width, K):
        columns = first + tl.arange(0, K)
        is_inside = columns < E.width
        if E.is_ordered:
            columns = tl.load(extras.to(tl.pointer_type(tl.int32)) + columns, is_inside, 0)
        x = tl.load(inputs[:, None] + columns[None, :], is_real[:, None] & is_inside[None, :], 0.0)
        sums = tl.dot(narrow(x), tl.trans(narrow(decode(rows, first, table, E, K))), sums)
    if E.has_bias:
        biases = extras.to(tl.pointer_type(tl.float32)) + E.width * E.is_ordered
        sums += tl.load(biases + numbers, numbers < height, 0.0)[None, :]
    tl.store(outputs[:, None] + numbers[None, :], sums * scale, is_real[:, None] & (numbers < height)[None, :])


@jit
def product(
    x: tl.tensor,
    out: tl.tensor,
    matrix: tl.tensor,
    table: tl.tensor,
    num_tokens: tl.tensor,
    height: tl.tensor,
    scale: tl.tensor,
    E: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    tokens = (tl.program_id(0) * M + tl.arange(0, M)).to(tl.int64)
    _multiply(x + tokens * E.width, out + tokens * height, tokens < num_tokens, matrix, table, height, scale, E, N, K)


@jit
def grouped_product(
    x: tl.tensor,
    out: tl.tensor,
    addresses: tl.tensor,  # of each expert's matrix; 0 for one with another encoding, and after the last
    table: tl.tensor,
    choices: tl.tensor,  # sorted by expert. Choice c reads row c // choices_per_row, and writes row c.
    choice_starts: tl.tensor,  # [experts + 1]
    tile_ends: tl.tensor,  # [experts]
    tile_experts: tl.tensor,
    choices_per_row: tl.tensor,
    x_stride: tl.tensor,
    out_stride: tl.tensor,
    height: tl.tensor,
    scale: tl.tensor,
    E: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    expert = tl.load(tile_experts + tl.program_id(0))
    address = tl.load(addresses + expert)
    if address != 0:
        first_tile = tl.load(tile_ends + expert - 1, expert > 0, 0)
        places = tl.load(choice_starts + expert) + (tl.program_id(0) - first_tile) * M + tl.arange(0, M)
        is_real = places < tl.load(choice_starts + expert + 1)
        own, matrix = tl.load(choices + places, is_real, 0), tl.multiple_of(address.to(tl.pointer_type(tl.uint8)), 16)
        inputs = x + own // choices_per_row * x_stride
        _multiply(inputs, out + own * out_stride, is_real, matrix, table, height, scale, E, N, K)


@jit
def look_up(
    numbers: tl.tensor,  # zeros come out for those that are not rows
    out: tl.tensor,
    matrix: tl.tensor,
    table: tl.tensor,
    count: tl.tensor,
    height: tl.tensor,
    scale: tl.tensor,
    E: tl.constexpr,
    M: tl.constexpr,
    K: tl.constexpr,
) -> None:
    tokens, first = (tl.program_id(0) * M + tl.arange(0, M)).to(tl.int64), tl.program_id(1) * K
    wanted = tl.load(numbers + tokens, tokens < count, -1)
    is_row = (wanted >= 0) & (wanted < height)
    values = decode(matrix + tl.where(is_row, wanted, 0)[:, None] * E.row_bytes, first, table, E, K)
    columns = first + tl.arange(0, K)
    is_inside = columns < E.width
    if E.is_ordered:
        order = (matrix + tl.cast(height, tl.int64) * E.row_bytes).to(tl.pointer_type(tl.int32))
        columns = tl.load(order + columns, is_inside, 0)
    values = tl.where(is_row[:, None], values * scale, 0.0)
    tl.store(out + tokens[:, None] * E.width + columns[None, :], values, (tokens < count)[:, None] & is_inside[None, :])
