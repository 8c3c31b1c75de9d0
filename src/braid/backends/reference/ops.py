from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from braid.batch import PAGE_TOKENS, Batch, Ints
from braid.checkpoint import Weight
from braid.ops import KVState, Linear, Mlp, Norm, Rope, Router


class ReferenceOps:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.cache: dict[KVState, Tensor] = {}  # [pages * PAGE_TOKENS, heads, key | value]
        self._weights: dict[Weight, Tensor] = {}

    def _floats(self, weight: Weight) -> Tensor:
        if weight not in self._weights:
            self._weights[weight] = torch.from_numpy(weight.to_floats()).to(self.device)
        return self._weights[weight]

    def _indices(self, values: Ints) -> Tensor:
        return torch.from_numpy(values).to(self.device, torch.int64)

    def _sequences(self, batch: Batch) -> Iterator[tuple[slice, Tensor]]:
        """Each sequence's rows and page table."""
        for rows, pages in zip(pairwise(batch.row_starts), pairwise(batch.page_starts), strict=True):
            yield slice(*rows), self._indices(batch.pages[slice(*pages)])

    def embed(self, table: Weight, batch: Batch, scale: float) -> Tensor:
        return self._floats(table)[self._indices(batch.token_ids)] * scale

    def take_logit_rows(self, x: Tensor, batch: Batch) -> Tensor:
        return x[self._indices(batch.logit_rows)]

    def add(self, x: Tensor, y: Tensor, scale: float) -> Tensor:
        return x + scale * y

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        heads: Tensor = x.unflatten(1, (-1, norm.weight.num_columns))
        result = self._floats(norm.weight) * (heads * torch.rsqrt(heads.square().mean(-1, keepdim=True) + norm.eps))
        return result.flatten(1)

    def linear(self, x: Tensor, *layers: Linear) -> Sequence[Tensor]:
        return [
            layer.scale
            * functional.linear(x, self._floats(layer.weight), self._floats(layer.bias) if layer.bias else None)
            for layer in layers
        ]

    def gated_mlp(self, x: Tensor, mlp: Mlp) -> Tensor:
        gate, up = self.linear(x, mlp.gate, mlp.up)
        return self.linear(functional.silu(gate) * up, mlp.down)[0]

    def rope(self, x: Tensor, rope: Rope, batch: Batch) -> Tensor:
        pairs = len(rope.frequencies)
        angles = self._indices(batch.positions)[:, None, None] * torch.from_numpy(rope.frequencies).to(self.device)
        cos, sin = rope.amplitude * angles.cos(), rope.amplitude * angles.sin()
        u, w, rest = x.unflatten(1, (-1, rope.head_width)).tensor_split([pairs, 2 * pairs], dim=-1)
        return torch.cat([u * cos - w * sin, w * cos + u * sin, rest], dim=-1).flatten(1)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, state: KVState, batch: Batch, scale: float) -> Tensor:
        cache = self.cache[state]
        q = q.unflatten(1, (state.num_heads, -1, state.key_width))  # [rows, KV heads, group, width]
        new = torch.cat([k.unflatten(1, (state.num_heads, -1)), v.unflatten(1, (state.num_heads, -1))], dim=-1)
        out = q.new_empty(*q.shape[:-1], state.value_width)
        for rows, pages in self._sequences(batch):
            positions = self._indices(batch.positions[rows])
            seen = torch.arange(int(batch.positions[rows][-1]) + 1, device=self.device)
            slots = pages[seen // PAGE_TOKENS] * PAGE_TOKENS + seen % PAGE_TOKENS
            cache[slots[positions]] = new[rows]
            keys, values = cache[slots].tensor_split([state.key_width], dim=-1)
            scores = scale * torch.einsum("ihgd,jhd->hgij", q[rows], keys)
            weights = scores.masked_fill(seen > positions[:, None], -torch.inf).softmax(-1)
            out[rows] = torch.einsum("hgij,jhd->ihgd", weights, values)
        return out.flatten(1)

    def route(self, logits: Tensor, router: Router) -> Tensor:
        weights, chosen = logits.softmax(-1).topk(router.top_k)
        if router.renormalize:
            weights = weights / weights.sum(-1, keepdim=True)
        return torch.cat([chosen.float(), weights], dim=1)

    def experts(self, x: Tensor, routing: Tensor, experts: Sequence[Mlp]) -> Tensor:
        chosen, weights = routing.chunk(2, dim=1)
        results = x.new_zeros(*chosen.shape, x.shape[1])
        # A batch with no rows visits every expert, which loads them.
        for number in chosen.unique().int().tolist() if len(x) else range(len(experts)):
            rows, choices = torch.where(chosen == number)
            results[rows, choices] = self.gated_mlp(x[rows], experts[number])
        return (weights[..., None] * results).sum(1)

    def all_reduce(self, x: Tensor) -> Tensor:
        return x
