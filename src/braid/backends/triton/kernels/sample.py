"""Chooses a token as `Draw` describes it, from the temperature on, with no sort.

A token's *weight* is its probability relative to the largest. min-p, top-k and top-p each become a *floor*, which a
weight must reach. A program takes one row of scores, TILE_TOKENS at a time, and each lane of the tile keeps its own
best token until the end.
"""

import triton.language as tl

from braid.backends.triton.kernels import jit

_NUM_SETTINGS = tl.constexpr(6)
_WEIGHT_BITS = tl.constexpr(30)  # the bits that may be set in a float32 from 0 to 1
_TOP_WEIGHT_BIT = tl.constexpr(1 << 29)
_NO_TOKEN = tl.constexpr(-1)


@jit
def _scramble(bits: tl.tensor) -> tl.tensor:
    """Applies MurmurHash3's finalizer."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@jit
def _exponential_noise(tokens: tl.tensor, key_low: tl.tensor, key_high: tl.tensor) -> tl.tensor:
    """Returns -log(1 - u), where u is a hash of the key and the token. A series keeps it accurate for a small u."""
    bits = _scramble(_scramble(tokens.to(tl.uint32) ^ key_low) + key_high)
    u = ((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31
    return tl.where(u < 0.01, u * (1 + u * (0.5 + u / 3)), -tl.log(tl.maximum(1 - u, 1e-10)))


@jit
def _total(
    scores: tl.tensor,
    max_score: tl.tensor,
    temperature: tl.tensor,
    floor: tl.tensor,
    IS_COUNT: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
) -> tl.tensor:
    """Returns the sum, or the count, of the weights that reach the floor."""
    sums = tl.zeros((TILE_TOKENS,), tl.float32)
    for first_token in range(0, VOCAB_SIZE, TILE_TOKENS):
        tokens = first_token + tl.arange(0, TILE_TOKENS)
        values = tl.load(scores + tokens, mask=tokens < VOCAB_SIZE, other=-float("inf"))
        weights = tl.exp((values - max_score) / temperature)
        sums += tl.where(weights >= floor, 1.0 if IS_COUNT else weights, 0.0)
    return tl.sum(sums)


@jit
def _highest_floor(
    scores: tl.tensor,
    max_score: tl.tensor,
    temperature: tl.tensor,
    wanted: tl.tensor,
    IS_COUNT: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
) -> tl.tensor:
    """Returns the highest floor whose `_total` is at least `wanted`.

    Weights are ordered as their bits are, so this is a binary search that settles one bit in each pass.
    """
    bits = tl.full((), 0, tl.int32)
    for step in range(_WEIGHT_BITS):
        trial = bits | (_TOP_WEIGHT_BIT >> step)
        total = _total(
            scores,
            max_score,
            temperature,
            floor=trial.to(tl.float32, bitcast=True),
            IS_COUNT=IS_COUNT,
            VOCAB_SIZE=VOCAB_SIZE,
            TILE_TOKENS=TILE_TOKENS,
        )
        bits = tl.where(total >= wanted, trial, bits)
    return tl.minimum(bits.to(tl.float32, bitcast=True), 1.0)


@jit
def _floor(
    scores: tl.tensor,
    max_score: tl.tensor,
    temperature: tl.tensor,
    settings: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
) -> tl.tensor:
    """Returns the floor that min-p, top-k and top-p leave, in that order."""
    top_p = tl.load(settings + 1).to(tl.float32)
    min_p = tl.load(settings + 2).to(tl.float32)
    top_k = tl.load(settings + 3).to(tl.float32)
    floor = min_p
    if (top_k > 0) & (top_k < VOCAB_SIZE):
        top_k_floor = _highest_floor(
            scores, max_score, temperature, wanted=top_k, IS_COUNT=True, VOCAB_SIZE=VOCAB_SIZE, TILE_TOKENS=TILE_TOKENS
        )
        floor = tl.maximum(floor, top_k_floor)
    if top_p < 1:
        mass = top_p * _total(
            scores, max_score, temperature, floor=floor, IS_COUNT=False, VOCAB_SIZE=VOCAB_SIZE, TILE_TOKENS=TILE_TOKENS
        )
        top_p_floor = _highest_floor(
            scores, max_score, temperature, wanted=mass, IS_COUNT=False, VOCAB_SIZE=VOCAB_SIZE, TILE_TOKENS=TILE_TOKENS
        )
        floor = tl.maximum(floor, top_p_floor)
    return floor


@jit
def choose(
    all_scores: tl.tensor,
    all_settings: tl.tensor,  # [rows, 6] float64: temperature, top_p, min_p, top_k, and the key's low and high halves
    out: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
) -> None:
    """Chooses each row's token, or -1 if its largest score is not finite. The grid is [rows]."""
    row = tl.program_id(0)
    scores = all_scores + row.to(tl.int64) * VOCAB_SIZE
    settings = all_settings + row * _NUM_SETTINGS

    # The first pass finds the largest score, whose token is the choice at temperature 0.
    best_values = tl.full((TILE_TOKENS,), -float("inf"), tl.float32)
    best_tokens = tl.zeros((TILE_TOKENS,), tl.int32)
    for first_token in range(0, VOCAB_SIZE, TILE_TOKENS):
        tokens = first_token + tl.arange(0, TILE_TOKENS)
        values = tl.load(scores + tokens, mask=tokens < VOCAB_SIZE, other=-float("inf"))
        values = tl.where(values == values, values, float("inf"))  # a NaN makes the largest score infinite
        best_tokens = tl.where(values > best_values, tokens, best_tokens)
        best_values = tl.maximum(values, best_values)
    max_score = tl.max(best_values)
    is_finite = tl.abs(max_score) < float("inf")

    # Gumbel-max sampling, in its exponential form: the largest weight / noise wins.
    temperature = tl.load(settings).to(tl.float32)
    if is_finite & (temperature > 0):
        floor = _floor(scores, max_score, temperature, settings, VOCAB_SIZE=VOCAB_SIZE, TILE_TOKENS=TILE_TOKENS)
        key_low = tl.load(settings + 4).to(tl.uint32)
        key_high = tl.load(settings + 5).to(tl.uint32)
        best_values = tl.zeros((TILE_TOKENS,), tl.float32)
        for first_token in range(0, VOCAB_SIZE, TILE_TOKENS):
            tokens = first_token + tl.arange(0, TILE_TOKENS)
            values = tl.load(scores + tokens, mask=tokens < VOCAB_SIZE, other=-float("inf"))
            weights = tl.exp((values - max_score) / temperature)
            values = tl.where(weights >= floor, weights / _exponential_noise(tokens, key_low, key_high), 0.0)
            best_tokens = tl.where(values > best_values, tokens, best_tokens)
            best_values = tl.maximum(values, best_values)

    lowest_best_token = tl.min(tl.where(best_values == tl.max(best_values), best_tokens, VOCAB_SIZE))
    tl.store(out + row, tl.where(is_finite, lowest_best_token, _NO_TOKEN))
