"""Paged attention for a ragged batch. A page is an address, and a layer lies `offset` bytes into it:

| keys [heads, PAGE, key width] | values [heads, PAGE, value width] | int8 only: peaks [2, heads, PAGE] |
"""

import triton.language as tl

from braid.backends.triton.kernels import jit
from braid.backends.triton.kernels.numbers import from_e4m3, to_e4m3
from braid.core.batch import PAGE_TOKENS

PAGE = tl.constexpr(PAGE_TOKENS)
NOTHING = tl.constexpr(-1e30)  # the peak of no scores


@jit
def _locate(layer: tl.tensor, head: tl.tensor, slots: tl.tensor, S: tl.constexpr, SIDE: tl.constexpr) -> tl.tensor:
    """The addresses of some tokens' keys (side 0) or values (side 1), and those of their peaks."""
    items = layer.to(tl.pointer_type(tl.float16 if S.cache_type == "auto" else tl.int8))
    row = head * PAGE + slots
    peaks = (layer + S.num_heads * PAGE * (S.key_width + S.value_width)).to(tl.pointer_type(tl.float16))
    width: tl.constexpr = S.value_width if SIDE else S.key_width
    return items + SIDE * S.num_heads * PAGE * S.key_width + row * width, peaks + SIDE * S.num_heads * PAGE + row


@jit
def write(
    x: tl.tensor,
    scales: tl.tensor,
    sequences: tl.tensor,
    positions: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    offset: tl.tensor,
    num_rows: tl.tensor,
    S: tl.constexpr,
    SIDE: tl.constexpr,
    M: tl.constexpr,
    W: tl.constexpr,
) -> None:
    width: tl.constexpr = S.value_width if SIDE else S.key_width
    rows, head, columns = tl.program_id(0) * M + tl.arange(0, M), tl.program_id(1), tl.arange(0, W)[None, :]
    sequence = tl.load(sequences + rows, rows < num_rows, -1)
    is_real = sequence >= 0
    position = tl.load(positions + rows, is_real, 0)
    page = tl.load(pages + tl.load(page_starts + sequence, is_real, 0) + position // PAGE, is_real, 0)
    to, peak_to = _locate((page + offset).to(tl.pointer_type(tl.int8)), head, position % PAGE, S, SIDE)
    mask = is_real[:, None] & (columns < width)
    values = tl.load(x + (rows.to(tl.int64)[:, None] * S.num_heads + head) * width + columns, mask, 0.0)
    if S.cache_type == "auto":
        items = tl.minimum(tl.maximum(values, -65504.0), 65504.0).to(tl.float16)
    elif S.cache_type == "fp8":
        items = to_e4m3(tl.div_rn(values, tl.load(scales + head))).to(tl.int8)
    else:
        peaks = tl.minimum(tl.maximum(tl.max(tl.abs(values), 1), 2.0**-14), 65504.0).to(tl.float16)
        tl.store(peak_to, peaks, is_real)
        items = tl.floor(127 * tl.minimum(tl.maximum(values / peaks[:, None], -1.0), 1.0) + 0.5).to(tl.int8)
    tl.store(to[:, None] + columns, items, mask)


@jit
def _read(
    layer: tl.tensor, head: tl.tensor, is_seen: tl.tensor, S: tl.constexpr, SIDE: tl.constexpr, W: tl.constexpr
) -> tl.tensor:
    width: tl.constexpr = S.value_width if SIDE else S.key_width
    rows, peaks = _locate(layer, head, tl.arange(0, PAGE), S, SIDE)
    items = tl.load(rows[:, None] + tl.arange(0, W)[None, :], is_seen[:, None] & (tl.arange(0, W) < width)[None, :], 0)
    if S.cache_type == "fp8":
        items = from_e4m3(items.to(tl.int32))
    elif S.cache_type == "int8":
        items = items.to(tl.float32) * (tl.load(peaks, is_seen, 0.0).to(tl.float32) / 127)[:, None]
    return items.to(tl.float16)


@jit
def attend(
    q: tl.tensor,
    partials: tl.tensor,  # [rows, query heads, splits, value width + 2]: weighted sums, peak, sum of weights
    key_scales: tl.tensor,
    query_starts: tl.tensor,  # a sequence's queries are those of its last rows
    row_starts: tl.tensor,
    positions: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    offset: tl.tensor,
    scale: tl.tensor,
    tiles_per_sequence: tl.tensor,
    S: tl.constexpr,
    GROUP: tl.constexpr,
    M: tl.constexpr,
    KW: tl.constexpr,
    VW: tl.constexpr,
) -> None:
    """M queries that read one KV head, numbered token by token, with one of the splits of the pages that they see."""
    sequence, first = tl.program_id(0) // tiles_per_sequence, tl.program_id(0) % tiles_per_sequence * M
    head, split, num_splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    first_row = tl.load(query_starts + sequence)
    num_rows = (tl.load(query_starts + sequence + 1) - first_row).to(tl.int32)
    if first < num_rows * GROUP:
        base = tl.load(positions + tl.load(row_starts + sequence + 1) - 1).to(tl.int32) + 1 - num_rows
        queries = first + tl.arange(0, M)
        is_real, own = queries < num_rows * GROUP, base + queries // GROUP
        numbers = ((first_row + queries // GROUP) * S.num_heads + head) * GROUP + queries % GROUP
        mask = is_real[:, None] & (tl.arange(0, KW) < S.key_width)[None, :]
        x = tl.load(q + numbers[:, None] * S.key_width + tl.arange(0, KW)[None, :], mask, 0.0).to(tl.float16)
        begin = tl.maximum(base + first // GROUP + 1 - S.window, S.first_position)
        end = base + tl.minimum((first + M - 1) // GROUP + 1, num_rows)
        share = ((end + PAGE - 1) // PAGE - begin // PAGE + num_splits - 1) // num_splits
        start, table = begin // PAGE + split * share, pages + tl.load(page_starts + sequence)
        factor = scale * tl.load(key_scales + head)
        peaks, totals, sums = (
            tl.full((M,), NOTHING, tl.float32),
            tl.zeros((M,), tl.float32),
            tl.zeros((M, VW), tl.float32),
        )
        for page in range(start, tl.minimum(start + share, (end + PAGE - 1) // PAGE)):
            layer = tl.multiple_of((tl.load(table + page) + offset).to(tl.pointer_type(tl.int8)), 16)
            seen = page * PAGE + tl.arange(0, PAGE)
            is_seen, ages = (seen >= begin) & (seen < end), own[:, None] - seen[None, :]
            scores = tl.dot(x, tl.trans(_read(layer, head, is_seen, S, 0, KW))) * factor
            scores = tl.where(is_seen[None, :] & (ages >= 0) & (ages < S.window), scores, -float("inf"))
            joint = tl.maximum(peaks, tl.max(scores, 1))
            weights, old_share, peaks = tl.exp(scores - joint[:, None]), tl.exp(peaks - joint), joint
            totals = totals * old_share + tl.sum(weights, 1)
            sums = tl.dot(weights.to(tl.float16), _read(layer, head, is_seen, S, 1, VW), sums * old_share[:, None])
        to = partials + (numbers * num_splits + split) * (S.value_width + 2)
        mask = is_real[:, None] & (tl.arange(0, VW) < S.value_width)[None, :]
        tl.store(to[:, None] + tl.arange(0, VW)[None, :], sums, mask)
        tl.store(to + S.value_width, peaks, is_real)
        tl.store(to + S.value_width + 1, totals, is_real)


@jit
def merge(
    partials: tl.tensor,
    out: tl.tensor,
    sinks: tl.tensor,
    value_scales: tl.tensor,
    query_starts: tl.tensor,
    num_sequences: tl.tensor,
    num_queries: tl.tensor,
    num_splits: tl.tensor,
    S: tl.constexpr,
    GROUP: tl.constexpr,
    M: tl.constexpr,
    VW: tl.constexpr,
) -> None:
    """Rows that only pad the batch get zeros."""
    numbers, columns = tl.program_id(0).to(tl.int64) * M + tl.arange(0, M), tl.arange(0, VW)[None, :]
    is_real, heads = (
        numbers < tl.load(query_starts + num_sequences) * S.num_heads * GROUP,
        numbers % (S.num_heads * GROUP),
    )
    peaks, totals, sums = tl.load(sinks + heads), tl.full((M,), 1.0, tl.float32), tl.zeros((M, VW), tl.float32)
    for split in range(num_splits):
        source = partials + (numbers * num_splits + split) * (S.value_width + 2)
        own = tl.load(source + S.value_width, is_real, NOTHING)
        joint = tl.maximum(peaks, own)
        old_share, share, peaks = tl.exp(peaks - joint), tl.exp(own - joint), joint
        totals = totals * old_share + share * tl.load(source + S.value_width + 1, is_real, 0.0)
        part = tl.load(source[:, None] + columns, is_real[:, None] & (columns < S.value_width), 0.0)
        sums = sums * old_share[:, None] + share[:, None] * part
    sums *= (tl.load(value_scales + heads // GROUP) / totals)[:, None]
    tl.store(
        out + numbers[:, None] * S.value_width + columns,
        sums,
        (numbers < num_queries)[:, None] & (columns < S.value_width),
    )
