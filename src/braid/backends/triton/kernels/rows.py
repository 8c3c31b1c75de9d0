"""Kernels that treat each row on its own."""

import triton.language as tl

from braid.backends.triton.kernels import jit
from braid.backends.triton.kernels.attention import PAGE


@jit
def norm_rope(
    x: tl.tensor,
    out: tl.tensor,
    gains: tl.tensor,  # None for no norm
    frequencies: tl.tensor,
    positions: tl.tensor,  # of x's rows
    eps: tl.tensor,
    amplitude: tl.tensor,
    count: tl.tensor,  # heads in all rows
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,  # 0 for no rotation
    M: tl.constexpr,
    W: tl.constexpr,
) -> None:
    heads, columns = (tl.program_id(0).to(tl.int64) * M + tl.arange(0, M))[:, None], tl.arange(0, W)[None, :]
    mask = (heads < count) & (columns < WIDTH)
    values = tl.load(x + heads * WIDTH + columns, mask, 0.0)
    if gains is not None:
        inverse = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)
        values *= inverse * tl.load(gains + columns, columns < WIDTH, 0.0)
    if PAIRS:
        turns, others = columns < 2 * PAIRS, (columns + PAIRS) % (2 * PAIRS)
        partners = tl.load(x + heads * WIDTH + others, mask, 0.0)
        if gains is not None:
            partners *= inverse * tl.load(gains + others)
        angles = tl.load(positions + heads // HEADS, heads < count, 0).to(tl.float32) * tl.load(
            frequencies + columns % PAIRS
        )
        turned = values * tl.cos(angles) + tl.where(columns < PAIRS, -partners, partners) * tl.sin(angles)
        values = tl.where(turns, amplitude * turned, values)
    tl.store(out + heads * WIDTH + columns, values, mask)


@jit
def gate(x: tl.tensor, gates: tl.tensor, out: tl.tensor, count: tl.tensor, KIND: tl.constexpr, N: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * N + tl.arange(0, N)
    g = tl.load(gates + at, at < count, 0.0)
    if KIND == "sigmoid":
        opened = 1 / (1 + tl.exp(-g))
    elif KIND == "silu":
        opened = g / (1 + tl.exp(-g))
    elif KIND == "gelu":
        opened = 0.5 * g * (1 + tl.erf(g * 0.70710678))
    else:
        opened = g / (1 + tl.exp(-1.59576912 * (g + 0.044715 * g * g * g)))
    tl.store(out + at, opened * tl.load(x + at, at < count, 0.0), at < count)


@jit
def _best(scores: tl.tensor, numbers: tl.tensor, LAST: tl.constexpr) -> tl.tensor:
    """In each row, the lowest number with the largest score. A row that is not finite still gets a valid one."""
    return tl.min(tl.where(scores == tl.max(scores, 1, keep_dims=True), numbers, LAST), 1, keep_dims=True)


@jit
def route(
    logits: tl.tensor,
    out: tl.tensor,
    biases: tl.tensor,  # None for none
    shared_logits: tl.tensor,  # the same
    num_rows: tl.tensor,
    R: tl.constexpr,
    M: tl.constexpr,
    W: tl.constexpr,
    K: tl.constexpr,
) -> None:
    rows, experts = (tl.program_id(0) * M + tl.arange(0, M))[:, None], tl.arange(0, W)[None, :]
    is_real, is_expert, places = rows < num_rows, experts < R.count, tl.arange(0, K)[None, :]
    scores = tl.load(logits + rows * R.count + experts, is_real & is_expert, 0.0)
    scores = tl.where(is_expert, scores, -float("inf"))
    if R.sigmoid:
        shares = 1 / (1 + tl.exp(-scores))
    else:
        shares = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
        shares /= tl.sum(shares, 1, keep_dims=True)
    if biases is not None:
        scores = shares + tl.load(biases + experts, is_expert, -float("inf"))
    if R.top_groups < R.num_groups:
        groups, worths = experts // (R.count // R.num_groups), tl.full((M, W), -float("inf"), tl.float32)
        for group in range(R.num_groups):
            members = tl.where(groups == group, scores, -float("inf"))
            second = tl.where(experts == _best(members, experts, R.count - 1), -float("inf"), members)
            worth = tl.max(members, 1, keep_dims=True) + tl.max(second, 1, keep_dims=True)
            worths = tl.where(groups == group, worth, worths)
        kept = tl.full((M, W), -float("inf"), tl.float32)
        for _ in range(R.top_groups):
            is_best = groups == _best(worths, groups, R.num_groups - 1)
            kept, worths = tl.where(is_best, scores, kept), tl.where(is_best, -float("inf"), worths)
        scores = kept
    chosen, weights = tl.full((M, K), R.count, tl.int32), tl.zeros((M, K), tl.float32)
    for place in range(R.top_k):
        best = _best(scores, experts, R.count - 1)
        chosen = tl.where(places == place, best, chosen)
        weights = tl.where(places == place, tl.sum(tl.where(experts == best, shares, 0.0), 1, keep_dims=True), weights)
        scores = tl.where(experts == best, -float("inf"), scores)
    if R.renormalize:
        weights /= tl.sum(weights, 1, keep_dims=True) + 1e-20
    weights *= R.scale
    if shared_logits is not None:
        weights = tl.where(places == R.top_k, 1 / (1 + tl.exp(-tl.load(shared_logits + rows, is_real, 0.0))), weights)
    to, mask = out + rows * 2 * R.num_chosen + places, is_real & (places < R.num_chosen)
    tl.store(to, chosen.to(tl.float32), mask)
    tl.store(to + R.num_chosen, weights, mask)


@jit
def move_hidden(
    x: tl.tensor,
    store: tl.tensor,
    numbers: tl.tensor,  # the store's row for each of x's
    sequences: tl.tensor,  # these two are also by x's rows
    positions: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    offset: tl.tensor,
    num_rows: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    SHIFT: tl.constexpr,  # 0 to save
    M: tl.constexpr,
    N: tl.constexpr,
) -> None:
    rows = (tl.program_id(0).to(tl.int64) * M + tl.arange(0, M))[:, None]
    columns = (tl.program_id(1) * N + tl.arange(0, N))[None, :]
    is_row, is_inside = rows < num_rows, columns < WIDTH
    number, sequence = tl.load(numbers + rows, is_row, -1), tl.load(sequences + rows, is_row, -1)
    position = tl.load(positions + rows, is_row, 0) - SHIFT
    index = position % PAGE - (PAGE - DEPTH)
    in_page = (sequence >= 0) & (index >= 0) & ((number < 0) if SHIFT else (number >= 0))
    page = tl.load(pages + tl.load(page_starts + sequence, in_page, 0) + position // PAGE, in_page, 0)
    kept = (page + offset).to(tl.pointer_type(tl.float32)) + index * WIDTH + columns
    if SHIFT:
        values = tl.load(store + number * WIDTH + columns, (number >= 0) & is_inside, 0.0)
        tl.store(x + rows * WIDTH + columns, values + tl.load(kept, in_page & is_inside, 0.0), is_row & is_inside)
    else:
        values = tl.load(x + rows * WIDTH + columns, is_row & is_inside, 0.0)
        tl.store(store + number * WIDTH + columns, values, (number >= 0) & is_inside)
        tl.store(kept, values, in_page & is_inside)
