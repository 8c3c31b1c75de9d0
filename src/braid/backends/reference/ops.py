from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from braid.checkpoint import Weight
from braid.core.batch import PAGE_TOKENS, STRIP_TOKENS, Batch, Ints
from braid.ops import Collectives, Conv, DeltaRule, Experts, Hidden, KVState, Linear, Mlp, Norm, Rope, Router, State
from braid.ops.placement import ExpertPlacement

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}


class ReferenceOps:
    def __init__(self, device: torch.device, cache_type: str, peers: Collectives[Tensor] | None) -> None:
        self._peers = cast(Collectives[Tensor], peers)  # a model on one rank never asks for them
        self.device, self._cache_type = device, cache_type
        self.cache: dict[State, Tensor] = {}  # the first axis counts pages or slots
        self.hidden_rows = torch.empty(0)
        self.weights: dict[Weight, Tensor] = {}

    def floats(self, weight: Weight) -> Tensor:
        """The whole weight on the device, where it then stays."""
        if weight not in self.weights:
            self.weights[weight] = torch.from_numpy(weight.to_floats()).to(self.device)
        return self.weights[weight]

    def _indices(self, values: NDArray[np.integer]) -> Tensor:
        return torch.from_numpy(values).to(self.device, torch.int64)

    def _scan(self, state: State, batch: Batch, step: Callable[[Tensor, int], Tensor]) -> None:
        """Carries a recurrent state through each sequence's rows: step(state, row) gives the next one."""
        slots = self.cache[state]
        for number, (begin, end) in enumerate(pairwise(batch.row_starts)):
            source, sure = batch.source_slots[number], end - 1 - batch.num_drafts[number]
            current = (
                slots[source, batch.num_replayed[number]].clone() if source >= 0 else slots.new_zeros(slots.shape[2:])
            )
            for row in range(begin, end):
                current = step(current, row)
                if batch.row_slots[row] >= 0:
                    slots[batch.row_slots[row], 0] = current
                if row > sure:
                    slots[batch.row_slots[sure], row - sure] = current

    def _tokens(self, x: Tensor, batch: Batch) -> Ints:
        """Those that x has rows for."""
        return np.arange(len(x), dtype=np.int32) if len(x) == len(batch.token_ids) else batch.logit_rows

    def _in_page(self, state: Hidden, batch: Batch, token: int, position: int) -> Tensor | None:
        """Where a page of this token's sequence keeps the hidden state of a position, if it does."""
        table = batch.page_starts[np.searchsorted(batch.row_starts, token, "right") - 1]
        index = position % PAGE_TOKENS - (PAGE_TOKENS - state.depth)
        return self.cache[state][batch.pages[table + position // PAGE_TOKENS], index] if index >= 0 else None

    def _as_cached(self, x: Tensor, num_heads: int, scales: Weight | None) -> Tensor:
        """[rows, heads, width], rounded as the cache's type demands, though still in float32."""
        heads: Tensor = x.unflatten(1, (num_heads, -1))
        if self._cache_type == "fp8":
            scale = self.floats(scales)[:, None] if scales else 1.0
            return (heads / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
        if self._cache_type == "int8":
            peaks = heads.abs().amax(-1, keepdim=True).clamp(2**-14, 65504).half().float()
            return (127 * (heads / peaks).clamp(-1, 1)).round() / 127 * peaks
        return heads

    def embed(self, table: Weight, batch: Batch, scale: float, first_token: int | None = None) -> Tensor:
        rows = self._indices(batch.token_ids) - (first_token or 0)
        own = rows if first_token is None else rows.clamp(0, table.num_rows - 1)
        return (self.floats(table)[own] * scale).where((own == rows)[:, None], 0)

    def take_logit_rows(self, x: Tensor, batch: Batch) -> Tensor:
        return x[self._indices(batch.logit_rows)]

    def concat(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, dim=1)

    def spread(self, x: Tensor, columns: NDArray[np.integer], width: int) -> Tensor:
        return x.new_full((len(x), width), -torch.inf).index_copy(1, self._indices(columns), x)

    def add(self, x: Tensor, y: Tensor, scale: float) -> Tensor:
        return x.add(y, alpha=scale)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return x * gate.sigmoid()

    def silu_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return x * functional.silu(gate)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        heads: Tensor = x.unflatten(1, (-1, norm.weight.num_columns))
        result = self.floats(norm.weight) * (heads * torch.rsqrt(heads.square().mean(-1, keepdim=True) + norm.eps))
        return result.flatten(1)

    def linear(self, x: Tensor, *layers: Linear) -> Sequence[Tensor]:
        return [
            layer.scale
            * functional.linear(x, self.floats(layer.weight), self.floats(layer.bias) if layer.bias else None)
            for layer in layers
        ]

    def draft_logits(self, x: Tensor, head: Linear, batch: Batch, first_token: int = 0) -> Tensor:
        (logits,) = self.linear(x, head)
        strips = (first_token + torch.arange(logits.shape[1], device=self.device)) // STRIP_TOKENS
        wanted = torch.isin(strips, self._indices(batch.head_strips)) | (len(batch.head_strips) == 0)
        return logits.where(wanted, -torch.inf)

    def gated_mlp(self, x: Tensor, mlp: Mlp) -> Tensor:
        gate, up = self.linear(x, mlp.gate, mlp.up)
        return self.linear(_ACTIVATIONS[mlp.activation](gate) * up, mlp.down)[0]

    def rope(self, x: Tensor, rope: Rope, batch: Batch, norm: Norm | None = None) -> Tensor:
        x, pairs = self.norm(x, norm) if norm else x, len(rope.frequencies)
        angles = self._indices(batch.positions[self._tokens(x, batch)])[:, None, None] * torch.from_numpy(
            rope.frequencies
        ).to(self.device)
        cos, sin = rope.amplitude * angles.cos(), rope.amplitude * angles.sin()
        u, w, rest = x.unflatten(1, (-1, rope.head_width)).tensor_split([pairs, 2 * pairs], dim=-1)
        return torch.cat([u * cos - w * sin, w * cos + u * sin, rest], dim=-1).flatten(1)

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, state: KVState, batch: Batch, scale: float, sinks: Weight | None = None
    ) -> Tensor:
        cache, tables = self.cache[state], batch.window_pages if state.window else batch.pages
        q = q.unflatten(1, (state.num_heads, -1, state.key_width))  # [rows, KV heads, group, width]
        k, v = (
            self._as_cached(k, state.num_heads, state.key_scales),
            self._as_cached(v, state.num_heads, state.value_scales),
        )
        new = torch.cat([k, v], dim=-1)
        sink = self.floats(sinks).view(*q.shape[1:3], 1, 1) if sinks else q.new_tensor(-torch.inf)
        out = q.new_empty(*q.shape[:-1], state.value_width)
        tokens, window = self._tokens(q, batch), state.window or 2**31 - 1
        for (begin, end), table in zip(pairwise(batch.row_starts), batch.page_starts, strict=False):
            pages, stop = self._indices(tables[table:]), int(batch.positions[end - 1]) + 1
            written = self._indices(batch.positions[begin:end])
            cache[pages[written // PAGE_TOKENS], written % PAGE_TOKENS] = new[begin:end]
            rows = slice(*np.searchsorted(tokens, [begin, end]))
            positions = self._indices(batch.positions[tokens[rows]])
            seen = torch.arange(max(stop - len(positions) + 1 - window, state.first_position), stop, device=self.device)
            keys, values = cache[pages[seen // PAGE_TOKENS], seen % PAGE_TOKENS].tensor_split([state.key_width], dim=-1)
            ages = positions[:, None] - seen
            scores = scale * torch.einsum("ihgd,jhd->hgij", q[rows], keys)
            scores = scores.masked_fill((ages < 0) | (ages >= window), -torch.inf)
            weights = torch.cat([scores, sink.expand(*scores.shape[:-1], 1)], dim=-1).softmax(-1)[..., :-1]
            out[rows] = torch.einsum("hgij,jhd->ihgd", weights, values)
        return out.flatten(1)

    def causal_conv(self, x: Tensor, conv: Conv, batch: Batch) -> Tensor:
        taps, out = self.floats(conv.weight).T, torch.empty_like(x)

        def step(earlier: Tensor, row: int) -> Tensor:
            inputs = torch.cat([earlier, x[row, None]])
            out[row] = (taps * inputs).sum(0)
            return inputs[1:]

        self._scan(conv, batch, step)
        return functional.silu(out)

    def delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, rule: DeltaRule, batch: Batch
    ) -> Tensor:
        heads = torch.arange(rule.num_value_heads, device=self.device)
        key_heads = heads % rule.num_key_heads if rule.tiled else heads * rule.num_key_heads // rule.num_value_heads
        q, k = (each.unflatten(1, (-1, 1, rule.key_width))[:, key_heads] for each in (q, k))  # [rows, heads, 1, width]
        q, k = (each * torch.rsqrt(each.square().sum(-1, keepdim=True) + 1e-6) for each in (q, k))
        v = v.unflatten(1, (-1, 1, rule.value_width))
        decay = (-self.floats(rule.rates) * functional.softplus(a + self.floats(rule.rate_biases))).exp()
        beta, out = b.sigmoid(), torch.empty_like(v)

        def step(state: Tensor, row: int) -> Tensor:
            state = decay[row, :, None, None] * state
            state = state + k[row].mT * (beta[row, :, None, None] * (v[row] - k[row] @ state))
            out[row] = q[row] @ state * rule.key_width**-0.5
            return state

        self._scan(rule, batch, step)
        return out.flatten(1)

    def save_hidden(self, x: Tensor, state: Hidden, batch: Batch) -> None:
        self.hidden_rows[self._indices(batch.hidden_targets)] = x
        for row, token in zip(x, self._tokens(x, batch), strict=True):
            if (kept := self._in_page(state, batch, token, batch.positions[token])) is not None:
                kept.copy_(row)

    def load_hidden(self, state: Hidden, batch: Batch, shift: int) -> Tensor:
        out = self.hidden_rows[self._indices(batch.hidden_sources)]
        for token in np.flatnonzero(batch.hidden_sources < 0).tolist():
            kept = self._in_page(state, batch, token, batch.positions[token] - shift)
            assert kept is not None
            out[token] = kept
        return out

    def route(self, logits: Tensor, router: Router, shared_logit: Tensor | None = None) -> Tensor:
        shares = logits.sigmoid() if router.sigmoid else logits.softmax(-1)
        groups = (shares + self.floats(router.bias) if router.bias else shares).unflatten(1, (router.num_groups, -1))
        if router.top_groups < router.num_groups:
            worst = groups.topk(2).values.sum(-1).argsort(descending=True)[:, router.top_groups :]
            groups = groups.scatter(1, worst[..., None].expand(-1, -1, groups.shape[2]), -torch.inf)
        chosen = groups.flatten(1).topk(router.top_k).indices
        weights = shares.gather(1, chosen)
        if router.renormalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        if shared_logit is None:
            return torch.cat([chosen.float(), router.scale * weights], dim=1)
        shared = torch.full_like(shared_logit, logits.shape[1])
        return torch.cat([chosen.float(), shared, router.scale * weights, shared_logit.sigmoid()], dim=1)

    def experts(self, x: Tensor, routing: Tensor, experts: Experts) -> Tensor:
        chosen, weights = routing.chunk(2, dim=1)
        results = x.new_zeros(*chosen.shape, x.shape[1])
        # A batch with no rows visits every expert, which loads them.
        for number in chosen.unique().int().tolist() if len(x) else range(len(experts.mlps)):
            rows, choices = torch.where(chosen == number)
            results[rows, choices] = self.gated_mlp(x[rows], experts.mlps[number])
        return (weights[..., None] * results).sum(1)

    def all_reduce(self, x: Tensor) -> Tensor:
        return self._peers.all_reduce(x)

    def all_gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        return self._peers.all_gather(x, widths)

    def send(self, x: Tensor) -> None:
        self._peers.send(x)

    def receive(self, batch: Batch, width: int) -> Tensor:
        return self._peers.receive(batch, width)

    def dispatch(self, x: Tensor, routing: Tensor, placement: ExpertPlacement) -> tuple[Tensor, Tensor]:
        return self._peers.dispatch(x, routing, placement)

    def combine(self, results: Tensor, routing: Tensor, placement: ExpertPlacement) -> Tensor:
        return self._peers.combine(results, routing, placement)
