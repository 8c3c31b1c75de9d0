"""`Draw`, spelled out."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from braid.core.draw import Draw, Logprobs, Sample


def _scramble(bits: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """MurmurHash3's finalizer."""
    bits = (bits ^ bits >> np.uint32(16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> np.uint32(13)) * np.uint32(0xC2B2AE35)
    return bits ^ bits >> np.uint32(16)


def _noise(key: int, count: int) -> Tensor:
    bits = _scramble(_scramble(np.arange(count, dtype=np.uint32) ^ np.uint32(key & 0xFFFFFFFF)) + np.uint32(key >> 32))
    return torch.from_numpy(-np.log1p(-((bits >> 1) + 0.5) / 2**31))


def adjusted(logits: Tensor, draw: Draw) -> Tensor:
    """On the logits' own device."""
    scores, repeated = logits.clone(), logits.new_tensor(draw.repeated, dtype=torch.int64)

    def add(pairs: Sequence[tuple[int, float]], sign: int) -> None:
        tokens = logits.new_tensor([token for token, _ in pairs], dtype=torch.int64)
        scores.index_add_(0, tokens, logits.new_tensor([value for _, value in pairs]), alpha=sign)

    add(draw.biases, 1)
    before = scores[repeated]
    scores[repeated] = torch.where(before > 0, before / draw.repetition_penalty, before * draw.repetition_penalty)
    add(draw.penalties, -1)
    if draw.allowed:
        bits = np.unpackbits(np.frombuffer(draw.allowed, np.uint8), count=len(scores), bitorder="little")
        scores.masked_fill_(torch.from_numpy(bits == 0).to(scores.device), -torch.inf)
    return scores


def _choose(scores: Tensor, draw: Draw) -> int:
    if draw.temperature == 0:
        return int(scores.argmax())
    weights = ((scores - scores.max()) / draw.temperature).exp().double()
    weights[weights < draw.min_p] = 0
    if 0 < draw.top_k < len(weights):
        weights[weights < weights.topk(draw.top_k).values[-1]] = 0
    if draw.top_p < 1:
        ranked = weights.sort(descending=True).values
        weights[weights < ranked[ranked.cumsum(0) - ranked < draw.top_p * ranked.sum()][-1]] = 0
    return int((weights / _noise(draw.key, len(weights))).argmax())


def sample_row(logits: Tensor, draw: Draw) -> Sample:
    scores = adjusted(logits, draw)
    return described(logits, _choose(scores, draw) if scores.max().isfinite() else -1, draw)


def described(logits: Tensor, chosen: int, draw: Draw) -> Sample:
    if chosen < 0:
        return Sample(-1)
    token = draw.given_token if draw.given_token >= 0 else chosen
    if draw.num_logprobs is None:
        return Sample(token)
    logprobs = logits.log_softmax(0)
    top = logits.argsort(descending=True, stable=True)[: max(draw.num_logprobs, 0)]
    values = logprobs if draw.num_logprobs < 0 else logprobs[top]
    rank = 1 + int((logits > logits[token]).sum())
    return Sample(token, Logprobs(float(logprobs[token]), rank, top.int().cpu().numpy(), values.cpu().numpy()))
