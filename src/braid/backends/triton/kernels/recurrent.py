"""The convolution and the delta rule. A slot is an address, or 0 for none, and a layer lies `offset` bytes into it."""

import triton.language as tl

from braid.backends.triton.kernels import jit

CHUNK = tl.constexpr(16)  # tokens whose updates are solved for together


@jit
def _input(
    x: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    mask: tl.tensor,
    begin: tl.tensor,
    history: tl.tensor,
    slot: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Rows before `begin` come from the history, whose address here is that of row `begin`."""
    earlier = tl.load(history + (rows - begin) * WIDTH + channels, mask & (tl.where(rows < begin, slot, 0) != 0), 0.0)
    return earlier + tl.load(x + rows * WIDTH + channels, mask & (rows >= begin), 0.0)


@jit
def convolve(
    x: tl.tensor,
    out: tl.tensor,
    taps: tl.tensor,
    sequences: tl.tensor,
    row_starts: tl.tensor,
    source_slots: tl.tensor,
    num_replayed: tl.tensor,
    offset: tl.tensor,
    num_rows: tl.tensor,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """A slot holds the last TAPS - 1 inputs, and then those of the drafts."""
    rows = (tl.program_id(0).to(tl.int64) * M + tl.arange(0, M))[:, None]
    channels = (tl.program_id(1) * N + tl.arange(0, N))[None, :]
    sequence = tl.load(sequences + rows, rows < num_rows, -1)
    is_real = sequence >= 0
    begin, slot = tl.load(row_starts + sequence, is_real, 0), tl.load(source_slots + sequence, is_real, 0)
    history = (slot + offset).to(tl.pointer_type(tl.float32))
    history += (TAPS - 1 + tl.load(num_replayed + sequence, is_real, 0)) * WIDTH
    sums = tl.zeros((M, N), tl.float32)
    for tap in tl.static_range(TAPS):
        inputs = _input(x, rows + tap + 1 - TAPS, channels, is_real & (channels < WIDTH), begin, history, slot, WIDTH)
        sums += inputs * tl.load(taps + channels * TAPS + tap, channels < WIDTH, 0.0)
    tl.store(out + rows * WIDTH + channels, sums / (1 + tl.exp(-sums)), (rows < num_rows) & (channels < WIDTH))


@jit
def keep_inputs(
    x: tl.tensor,
    row_starts: tl.tensor,
    source_slots: tl.tensor,
    num_replayed: tl.tensor,
    num_drafts: tl.tensor,
    row_slots: tl.tensor,
    next_saves: tl.tensor,
    offset: tl.tensor,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    DEPTH: tl.constexpr,
    N: tl.constexpr,
) -> None:
    sequence, channels = tl.program_id(0), (tl.program_id(1) * N + tl.arange(0, N))[None, :]
    begin, end, slot = (
        tl.load(row_starts + sequence),
        tl.load(row_starts + sequence + 1),
        tl.load(source_slots + sequence),
    )
    history = (slot + offset).to(tl.pointer_type(tl.float32)) + (TAPS - 1 + tl.load(num_replayed + sequence)) * WIDTH
    places, drafts = tl.arange(0, DEPTH)[:, None], tl.load(num_drafts + sequence)
    row = tl.load(next_saves + begin, begin < end, end)
    while row < end:
        mask = (places < TAPS - 1 + tl.where(row == end - 1 - drafts, drafts, 0)) & (channels < WIDTH)
        inputs = _input(x, row + 2 - TAPS + places, channels, mask, begin, history, slot, WIDTH)
        tl.debug_barrier()  # the target may be the source
        target = (tl.load(row_slots + row) + offset).to(tl.pointer_type(tl.float32))
        tl.store(target + places * WIDTH + channels, inputs, mask)
        row = tl.load(next_saves + row + 1, row + 1 < end, end)


@jit
def _tokens(
    q: tl.tensor,
    k: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    rate: tl.tensor,
    rate_bias: tl.tensor,
    rows: tl.tensor,
    is_real: tl.tensor,
    S: tl.constexpr,
    KW: tl.constexpr,
) -> tl.tensor:
    """q and k at their lengths, the logarithm of the decay, and beta. A row that is not real changes nothing."""
    head, columns = tl.program_id(1), tl.arange(0, KW)[None, :]
    key_head = head % S.num_key_heads if S.tiled else head * S.num_key_heads // S.num_value_heads
    at, mask = (rows * S.num_key_heads + key_head) * S.key_width + columns, is_real & (columns < S.key_width)
    queries, keys = tl.load(q + at, mask, 0.0), tl.load(k + at, mask, 0.0)
    queries *= tl.rsqrt((tl.sum(queries * queries, 1, keep_dims=True) + 1e-6) * S.key_width)
    keys *= tl.rsqrt(tl.sum(keys * keys, 1, keep_dims=True) + 1e-6)
    step = tl.load(a + rows * S.num_value_heads + head, is_real, 0.0) + rate_bias
    small = tl.exp(-tl.abs(step))
    softplus = tl.maximum(step, 0.0) + tl.where(small < 1e-3, small * (1 - small / 2), tl.log(1 + small))
    beta = 1 / (1 + tl.exp(-tl.load(b + rows * S.num_value_heads + head, is_real, 0.0)))
    return queries, keys, tl.where(is_real, -rate * softplus, 0.0), tl.where(is_real, beta, 0.0)


@jit
def _advance_chunk(
    state: tl.tensor, queries: tl.tensor, keys: tl.tensor, values: tl.tensor, decays: tl.tensor, beta: tl.tensor
) -> tl.tensor:
    """The changes u solve (I + A) u = beta (v - k S), where A is how much each token recalls of the earlier ones'."""
    row, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    since_start = tl.cumsum(decays, 0)
    between = tl.exp(tl.where(row >= column, since_start - tl.trans(since_start), -float("inf")))
    power = tl.where(row > column, -beta * between * tl.dot(keys, tl.trans(keys), input_precision="tf32x3"), 0.0)
    inverse = tl.where(row == column, 1.0, power)
    for _ in tl.static_range(3):  # (I - A)(I + A^2)(I + A^4)(I + A^8), since A^16 is 0
        power = tl.dot(power, power, input_precision="ieee")
        inverse += tl.dot(inverse, power, input_precision="ieee")
    errors = beta * (values - tl.exp(since_start) * tl.dot(keys, state, input_precision="tf32x3"))
    changes = tl.dot(inverse, errors, input_precision="ieee")
    out = tl.exp(since_start) * tl.dot(queries, state) + tl.dot(between * tl.dot(queries, tl.trans(keys)), changes)
    whole = tl.sum(decays)
    kept = tl.trans(keys * tl.exp(whole - since_start))
    return tl.exp(whole) * state + tl.dot(kept, changes, input_precision="tf32x3"), out


@jit
def delta_rule(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    rates: tl.tensor,
    rate_biases: tl.tensor,
    row_starts: tl.tensor,
    source_slots: tl.tensor,
    num_replayed: tl.tensor,
    num_drafts: tl.tensor,
    row_slots: tl.tensor,
    next_saves: tl.tensor,
    offset: tl.tensor,
    S: tl.constexpr,
    KW: tl.constexpr,
    N: tl.constexpr,
    CHUNKED: tl.constexpr,
) -> None:
    """N columns of one head's state, through one sequence. In a slot they are [KW, N], followed by a log with
    | key [KW] | change [N] | decay | for each draft. The drafts never reach the state itself."""
    sequence, head, block = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    row, end, source = (
        tl.load(row_starts + sequence),
        tl.load(row_starts + sequence + 1),
        tl.load(source_slots + sequence),
    )
    sure = end - tl.load(num_drafts + sequence)
    own = offset + 4 * (head * tl.num_programs(2) + block) * (KW * N + S.max_drafts * (KW + N + 1))
    keys_at, lanes = tl.arange(0, KW)[:, None], tl.arange(0, N)[None, :]
    columns, is_inside = head * S.value_width + block * N + lanes, block * N + lanes < S.value_width
    width: tl.constexpr = S.num_value_heads * S.value_width
    rate, rate_bias = tl.load(rates + head), tl.load(rate_biases + head)
    saved = (source + own).to(tl.pointer_type(tl.float32))
    state = tl.load(saved + keys_at * N + lanes, tl.where(is_inside, source, 0) != 0, 0.0)
    for draft in range(tl.load(num_replayed + sequence)):
        entry = saved + KW * N + draft * (KW + N + 1)
        state = state * tl.load(entry + KW + N) + tl.load(entry + keys_at) * tl.load(entry + KW + lanes)
    tl.debug_barrier()  # the same log may be written next
    while row < end:
        stop = row + 1
        if CHUNKED:
            stop = tl.maximum(tl.minimum(tl.minimum(tl.load(next_saves + row) + 1, sure), row + CHUNK), stop)
        if CHUNKED and stop - row > 1:
            rows = row + tl.arange(0, CHUNK)[:, None]
            queries, keys, decays, betas = _tokens(q, k, a, b, rate, rate_bias, rows, rows < stop, S, KW)
            values = tl.load(v + rows * width + columns, (rows < stop) & is_inside, 0.0)
            state, results = _advance_chunk(state, queries, keys, values, decays, betas)
            tl.store(out + rows * width + columns, results, (rows < stop) & is_inside)
        else:
            one = row + tl.zeros((1, 1), tl.int64)
            query, key, decay, beta = _tokens(q, k, a, b, rate, rate_bias, one, one < end, S, KW)
            column, factor = tl.trans(key), tl.exp(decay)
            state *= factor
            change = beta * (
                tl.load(v + one * width + columns, is_inside, 0.0) - tl.sum(column * state, 0, keep_dims=True)
            )
            state += column * change
            tl.store(out + one * width + columns, tl.sum(tl.trans(query) * state, 0, keep_dims=True), is_inside)
            if row >= sure:
                log = (tl.load(row_slots + sure - 1) + own).to(tl.pointer_type(tl.float32))
                log += KW * N + (row - sure) * (KW + N + 1)
                tl.store(log + keys_at, column)
                tl.store(log + KW + lanes, change)
                tl.store(log + KW + N, tl.sum(factor))
        target = tl.load(row_slots + stop - 1)
        if target != 0:
            tl.store((target + own).to(tl.pointer_type(tl.float32)) + keys_at * N + lanes, state)
        row = stop
