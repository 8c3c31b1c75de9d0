"""`Draw`, from the temperature on, with no sort."""

import triton.language as tl

from braid.backends.triton.kernels import jit


@jit
def _scramble(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@jit
def _total(
    scores: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    floor: tl.tensor,
    WIDTH: tl.constexpr,
    N: tl.constexpr,
    COUNTS: tl.constexpr,
) -> tl.tensor:
    """The sum, or the number, of the weights that reach the floor."""
    sums = tl.zeros((N,), tl.float32)
    for first in range(0, WIDTH, N):
        tokens = first + tl.arange(0, N)
        weights = tl.exp((tl.load(scores + tokens, tokens < WIDTH, -float("inf")) - peak) / temperature)
        sums += tl.where(weights >= floor, 1.0 if COUNTS else weights, 0.0)
    return tl.sum(sums)


@jit
def _highest_floor(
    scores: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    wanted: tl.tensor,
    WIDTH: tl.constexpr,
    N: tl.constexpr,
    COUNTS: tl.constexpr,
) -> tl.tensor:
    """That leaves a total of `wanted`. Weights are at most 1, and are ordered as their bits are."""
    bits = tl.full((), 0, tl.int32)
    for step in range(30):
        trial = bits | (0x20000000 >> step)
        total = _total(scores, peak, temperature, trial.to(tl.float32, bitcast=True), WIDTH, N, COUNTS)
        bits = tl.where(total >= wanted, trial, bits)
    return tl.minimum(bits.to(tl.float32, bitcast=True), 1.0)


@jit
def choose(
    all_scores: tl.tensor,
    settings: tl.tensor,  # [rows, 6] float64: temperature, top_p, min_p, top_k, and the key's halves
    out: tl.tensor,
    WIDTH: tl.constexpr,
    N: tl.constexpr,
) -> None:
    scores, own = all_scores + tl.program_id(0).to(tl.int64) * WIDTH, settings + 6 * tl.program_id(0)
    best, winners = tl.full((N,), -float("inf"), tl.float32), tl.zeros((N,), tl.int32)
    for first in range(0, WIDTH, N):
        tokens = first + tl.arange(0, N)
        values = tl.load(scores + tokens, tokens < WIDTH, -float("inf"))
        values = tl.where(values == values, values, float("inf"))
        winners, best = tl.where(values > best, tokens, winners), tl.maximum(values, best)
    peak, temperature = tl.max(best), tl.load(own).to(tl.float32)
    is_finite = tl.abs(peak) < float("inf")
    if is_finite & (temperature > 0):
        top_p, floor, top_k = (
            tl.load(own + 1).to(tl.float32),
            tl.load(own + 2).to(tl.float32),
            tl.load(own + 3).to(tl.float32),
        )
        if (top_k > 0) & (top_k < WIDTH):
            floor = tl.maximum(floor, _highest_floor(scores, peak, temperature, top_k, WIDTH, N, True))
        if top_p < 1:
            wanted = top_p * _total(scores, peak, temperature, floor, WIDTH, N, False)
            floor = tl.maximum(floor, _highest_floor(scores, peak, temperature, wanted, WIDTH, N, False))
        low, high = tl.load(own + 4).to(tl.uint32), tl.load(own + 5).to(tl.uint32)
        best = tl.zeros((N,), tl.float32)
        for first in range(0, WIDTH, N):
            tokens = first + tl.arange(0, N)
            weights = tl.exp((tl.load(scores + tokens, tokens < WIDTH, -float("inf")) - peak) / temperature)
            u = ((_scramble(_scramble(tokens.to(tl.uint32) ^ low) + high) >> 1).to(tl.float32) + 0.5) * 2.0**-31
            noise = tl.where(u < 0.01, u * (1 + u * (0.5 + u / 3)), -tl.log(tl.maximum(1 - u, 1e-10)))
            values = tl.where(weights >= floor, weights / noise, 0.0)
            winners, best = tl.where(values > best, tokens, winners), tl.maximum(values, best)
    tl.store(out + tl.program_id(0), tl.where(is_finite, tl.min(tl.where(best == tl.max(best), winners, WIDTH)), -1))
