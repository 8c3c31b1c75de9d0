"""Sampling as `Draw` describes it, spelled out for one row of logits."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from braid.core.draw import Draw, Logprobs, Sample

_NO_TOKEN = -1


def sample_row(logits: Tensor, draw: Draw) -> Sample:
    scores = adjusted(logits, draw)
    chosen = _choose(scores, draw) if scores.max().isfinite() else _NO_TOKEN
    return described(logits, chosen, draw)


def adjusted(logits: Tensor, draw: Draw) -> Tensor:
    """Returns the logits after the draw's biases, penalties and mask, on their own device."""
    scores = logits.clone()

    def add(pairs: Sequence[tuple[int, float]], sign: int) -> None:
        tokens = logits.new_tensor([token for token, _ in pairs], dtype=torch.int64)
        scores.index_add_(0, tokens, logits.new_tensor([value for _, value in pairs]), alpha=sign)

    add(draw.biases, sign=1)
    repeated = logits.new_tensor(draw.repeated, dtype=torch.int64)
    before = scores[repeated]
    scores[repeated] = torch.where(before > 0, before / draw.repetition_penalty, before * draw.repetition_penalty)
    add(draw.penalties, sign=-1)
    if draw.allowed:
        bits = np.unpackbits(np.frombuffer(draw.allowed, np.uint8), count=len(scores), bitorder="little")
        scores.masked_fill_(torch.from_numpy(bits == 0).to(scores.device), -torch.inf)
    return scores


def _choose(scores: Tensor, draw: Draw) -> int:
    """Picks a token by the exponential form of Gumbel-max sampling: the largest probability / noise wins."""
    if draw.temperature == 0:
        return int(scores.argmax())
    weights = ((scores - scores.max()) / draw.temperature).exp().double()  # probabilities, relative to the largest
    weights[weights < draw.min_p] = 0
    if 0 < draw.top_k < len(weights):
        weights[weights < weights.topk(draw.top_k).values[-1]] = 0
    if draw.top_p < 1:
        ranked = weights.sort(descending=True).values
        mass_before = ranked.cumsum(0) - ranked
        smallest_kept = ranked[mass_before < draw.top_p * ranked.sum()][-1]
        weights[weights < smallest_kept] = 0
    return int((weights / _exponential_noise(draw.key, len(weights))).argmax())


def _exponential_noise(key: int, num_tokens: int) -> Tensor:
    """Returns a number for each token that depends on nothing but the key and the token."""
    key_low = np.uint32(key & 0xFFFFFFFF)
    key_high = np.uint32(key >> 32)
    bits = _scramble(_scramble(np.arange(num_tokens, dtype=np.uint32) ^ key_low) + key_high)
    uniform = ((bits >> 1) + 0.5) / 2**31
    return torch.from_numpy(-np.log1p(-uniform))


def _scramble(bits: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """Applies MurmurHash3's finalizer."""
    bits = (bits ^ (bits >> np.uint32(16))) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> np.uint32(13))) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> np.uint32(16))


def described(logits: Tensor, chosen: int, draw: Draw) -> Sample:
    """Returns the sample for a chosen token, or for the draw's given one, with the logprobs that the draw asks for."""
    if chosen < 0:
        return Sample(_NO_TOKEN)
    token = draw.given_token if draw.given_token >= 0 else chosen
    if draw.num_logprobs is None:
        return Sample(token)
    logprobs = logits.log_softmax(0)
    top_tokens = logits.argsort(descending=True, stable=True)[: max(draw.num_logprobs, 0)]
    top_logprobs = logprobs if draw.num_logprobs < 0 else logprobs[top_tokens]
    rank = 1 + int((logits > logits[token]).sum())
    description = Logprobs(float(logprobs[token]), rank, top_tokens.int().cpu().numpy(), top_logprobs.cpu().numpy())
    return Sample(token, description)
