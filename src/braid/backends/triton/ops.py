"""The ops as launches.

None reads from the device, so a whole pass can be captured. They read the batch's copy in `step`.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from braid.backends.reference.ops import ReferenceOps
from braid.backends.reference.overrides import supports
from braid.backends.triton import kernels, products
from braid.backends.triton.cache import Cache, delta_block
from braid.backends.triton.kernels import attention, padded, recurrent, rows
from braid.backends.triton.products import Schedule, Stack
from braid.backends.triton.steps import DeviceBatch
from braid.backends.triton.weights import Matrix
from braid.checkpoint import Weight
from braid.core.batch import Batch, Rows
from braid.ops import Conv, DeltaRule, Experts, Hidden, KVState, Linear, Mlp, Norm, Ops, Rope, Router

logger = logging.getLogger("braid")

_TILE = 2**16 if kernels.IS_INTERPRETED else 2**11  # numbers that one program takes, where rows are short
_WANTED_PROGRAMS = 4 if kernels.IS_INTERPRETED else 256  # attention splits its keys until it has about this many


@dataclass(frozen=True)
class _Routing:
    count: int
    num_chosen: int
    top_k: int
    renormalize: bool
    sigmoid: bool
    num_groups: int
    top_groups: int
    scale: float


def _rows_per_program(count: int, width: int) -> int:
    """On a GPU it depends on the width alone, so that a new batch size compiles nothing."""
    return min(max(_TILE // width, 1), padded(count) if kernels.IS_INTERPRETED else 16)


class TritonOps(ReferenceOps):
    state_cache: Cache
    step: DeviceBatch  # of the pass that is running
    host_experts: Callable[[Tensor, Tensor, Experts], Tensor] | None = None

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.matrices: dict[tuple[Weight, Weight | None], Matrix] = {}
        self.stacks: dict[Experts, list[Stack]] = {}
        self._constants: dict[Any, Tensor] = {}
        self._slow_formats: set[str] = set()

    def _matrix(self, weight: Weight, bias: Weight | None = None) -> Matrix:
        if (weight, bias) not in self.matrices:
            self.matrices[weight, bias] = matrix = Matrix(weight, bias, self.device)
            if matrix.encoding.block_bytes and (name := matrix.encoding.name) not in self._slow_formats:
                self._slow_formats.add(name)
                logger.warning(
                    "%s has no tuned GPU kernel: it stays quantized, and is decoded slowly at each use", name
                )
        return self.matrices[weight, bias]

    def _constant(self, key: Any, make: Callable[[], NDArray[Any]]) -> Tensor:
        if key not in self._constants:
            self._constants[key] = torch.from_numpy(make()).to(self.device)
        return self._constants[key]

    def _vector(self, weight: Weight | None, size: int, default: float) -> Tensor:
        if weight:
            return self.floats(weight)
        return self._constant((size, default), lambda: np.full(size, default, np.float32))

    def embed(self, table: Weight, batch: Batch, scale: float, first_token: int | None = None) -> Tensor:
        return products.look_up(self.step.token_ids - (first_token or 0), self._matrix(table), scale)

    def input(self, name: str, width: int, rows: Rows, batch: Batch) -> Tensor:
        return self.step.input(name, width, rows, batch)

    def put_embedded_rows(self, x: Tensor, given: Tensor, batch: Batch, scale: float) -> Tensor:
        return x.index_copy(0, self.step.embedded_rows, given * scale) if len(given) else x

    def take_logit_rows(self, x: Tensor, batch: Batch) -> Tensor:
        return x.index_select(0, self.step.logit_rows)

    def spread(self, x: Tensor, columns: NDArray[np.integer], width: int) -> Tensor:
        places = self._constant(columns.tobytes(), lambda: columns.astype(np.int64))
        return x.new_full((len(x), width), -torch.inf).index_copy_(1, places, x)

    def _gate(self, x: Tensor, gate: Tensor, kind: str) -> Tensor:
        out = torch.empty_like(x)
        kernels.launch(
            rows.gate, (-(-x.numel() // _TILE),), x, gate, out, x.numel(), kind, min(_TILE, padded(x.numel(), 2**11))
        )
        return out

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return self._gate(x, gate, "sigmoid")

    def silu_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return self._gate(x, gate, "silu")

    def _norm_rope(
        self, x: Tensor, width: int, norm: Norm | None, rope: Rope | None, positions: Tensor | None
    ) -> Tensor:
        out, count = torch.empty_like(x), x.numel() // width
        gains, eps = (self.floats(norm.weight), norm.eps) if norm else (None, 0.0)
        frequencies = self._constant(rope, lambda: rope.frequencies) if rope else None
        amplitude, pairs = (rope.amplitude, len(rope.frequencies)) if rope else (1.0, 0)
        step = _rows_per_program(count, padded(width))
        arguments = x, out, gains, frequencies, positions, eps, amplitude, count, x.shape[1] // width, width, pairs
        kernels.launch(rows.norm_rope, (-(-count // step),), *arguments, step, padded(width))
        return out

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return self._norm_rope(x, norm.weight.num_columns, norm, None, None)

    @supports("Batch.rope_positions")
    def rope(self, x: Tensor, rope: Rope, batch: Batch, norm: Norm | None = None) -> Tensor:
        positions = self.step.logit_rope_positions if batch.output_rows is Rows.LOGITS else self.step.rope_positions
        return self._norm_rope(x, rope.head_width, norm, rope, positions)

    def linear(self, x: Tensor, *layers: Linear) -> Sequence[Tensor]:
        return [products.multiply(x, self._matrix(layer.weight, layer.bias), layer.scale) for layer in layers]

    def draft_logits(self, x: Tensor, head: Linear, batch: Batch, first_token: int = 0) -> Tensor:
        return Ops.draft_logits(self, x, head, batch, first_token)  # the reference op would read the host's batch

    @supports("Mlp.activation=sigmoid")
    def gated_mlp(self, x: Tensor, mlp: Mlp) -> Tensor:
        up, gate = self.linear(x, mlp.up, mlp.gate)
        return self.linear(self._gate(up, gate, mlp.activation), mlp.down)[0]

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, state: KVState, batch: Batch, scale: float, sinks: Weight | None = None
    ) -> Tensor:
        shape, heads, group = self.state_cache.kv_shape(state), state.num_heads, q.shape[1] // k.shape[1]
        place = (
            self.step.page_starts,
            self.step.window_pages if state.window else self.step.pages,
            self.state_cache.offsets[state],
        )
        given = (state.key_scales, state.value_scales) if shape.cache_type == "fp8" else (None, None)
        scales, widths = (
            [self._vector(each, heads, 1.0) for each in given],
            [padded(state.key_width, 16), padded(state.value_width, 16)],
        )
        for side, x in enumerate((k, v)):
            step = _rows_per_program(len(x), widths[side])
            arguments = (
                x,
                scales[side],
                self.step.sequences,
                self.step.positions,
                *place,
                len(x),
                shape,
                side,
                step,
                widths[side],
            )
            kernels.launch(attention.write, (-(-len(x) // step), heads), *arguments)

        starts, num_sequences = (
            self.step.logit_starts if batch.output_rows is Rows.LOGITS else self.step.row_starts,
            self.step.shape.num_sequences,
        )
        longest = min(self.step.shape.longest, len(q)) * group
        size = products.tile_rows(longest)
        num_tiles = -(-longest // size)
        num_splits = min(
            max(_WANTED_PROGRAMS // max(num_sequences * num_tiles * heads, 1), 1), 32, shape.window // 64 + 1
        )
        partials = q.new_empty(len(q), heads * group, num_splits, state.value_width + 2)
        rest = self.step.row_starts, self.step.positions, *place, scale, num_tiles, shape, group, size, *widths
        kernels.launch(
            attention.attend, (num_sequences * num_tiles, heads, num_splits), q, partials, scales[0], starts, *rest
        )

        out, count = q.new_empty(len(q), heads * group * state.value_width), len(q) * heads * group
        step, sink_scores = _rows_per_program(count, widths[1]), self._vector(sinks, heads * group, -1e29)
        sizes = num_sequences, count, num_splits, shape, group, step, widths[1]
        kernels.launch(attention.merge, (-(-count // step),), partials, out, sink_scores, scales[1], starts, *sizes)
        return out

    def causal_conv(self, x: Tensor, conv: Conv, batch: Batch) -> Tensor:
        out, (num_rows, width), taps = torch.empty_like(x), x.shape, conv.weight.num_columns
        sources = self.step.row_starts, self.step.source_slots, self.step.num_replayed
        offset, step, num_blocks = self.state_cache.offsets[conv], _rows_per_program(num_rows, 256), -(-width // 256)
        inputs = x, out, self.floats(conv.weight), self.step.sequences, *sources, offset, num_rows
        kernels.launch(recurrent.convolve, (-(-num_rows // step), num_blocks), *inputs, width, taps, step, 256)
        saves, depth = (
            (self.step.num_drafts, self.step.row_slots, self.step.next_saves),
            padded(taps - 1 + self.state_cache.spec.max_drafts),
        )
        grid = self.step.shape.num_sequences, num_blocks
        kernels.launch(recurrent.keep_inputs, grid, x, *sources, *saves, offset, width, taps, depth, 256)
        return out

    def delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, rule: DeltaRule, batch: Batch
    ) -> Tensor:
        out, shape, (keys, columns) = torch.zeros_like(v), self.state_cache.delta_shape(rule), delta_block(rule)
        grid = self.step.shape.num_sequences, rule.num_value_heads, -(-rule.value_width // columns)
        inputs = q, k, v, a, b, out, self.floats(rule.rates), self.floats(rule.rate_biases), self.step.row_starts
        slots = (
            self.step.source_slots,
            self.step.num_replayed,
            self.step.num_drafts,
            self.step.row_slots,
            self.step.next_saves,
        )
        is_chunked = self.step.shape.longest > padded(2 + shape.max_drafts)
        kernels.launch(
            recurrent.delta_rule,
            grid,
            *inputs,
            *slots,
            self.state_cache.offsets[rule],
            shape,
            keys,
            columns,
            is_chunked,
        )
        return out

    def _move_hidden(self, x: Tensor, numbers: Tensor, state: Hidden, x_rows: Rows, shift: int) -> Tensor:
        is_whole, step = x_rows is Rows.TOKENS, _rows_per_program(len(x), 256)
        tokens = (
            (self.step.sequences, self.step.positions)
            if is_whole
            else (self.step.logit_sequences, self.step.logit_positions)
        )
        place = self.step.page_starts, self.step.pages, self.state_cache.offsets[state]
        arguments = x, self.state_cache.hidden_rows, numbers, *tokens, *place, len(x), state.width, state.depth, shift
        kernels.launch(rows.move_hidden, (-(-len(x) // step), -(-state.width // 256)), *arguments, step, 256)
        return x

    def save_hidden(self, x: Tensor, state: Hidden, batch: Batch) -> None:
        self._move_hidden(x, self.step.hidden_targets, state, batch.output_rows, 0)

    def load_hidden(self, state: Hidden, batch: Batch, shift: int) -> Tensor:
        out = self.state_cache.hidden_rows.new_empty(len(self.step.positions), state.width)
        return self._move_hidden(out, self.step.hidden_sources, state, Rows.TOKENS, shift)

    def route(self, logits: Tensor, router: Router, shared_logit: Tensor | None = None) -> Tensor:
        (num_rows, count), num_chosen = logits.shape, router.top_k + (shared_logit is not None)
        choice = router.top_k, router.renormalize, router.sigmoid, router.num_groups, router.top_groups, router.scale
        out, step = logits.new_empty(num_rows, 2 * num_chosen), _rows_per_program(num_rows, 4 * padded(count))
        inputs = logits, out, router.bias and self.floats(router.bias), shared_logit, num_rows
        sizes = _Routing(count, num_chosen, *choice), step, padded(count), padded(num_chosen)
        kernels.launch(rows.route, (-(-num_rows // step),), *inputs, *sizes)
        return out

    @supports("Mlp.activation=sigmoid")
    def experts(self, x: Tensor, routing: Tensor, experts: Experts) -> Tensor:
        if self.host_experts:
            return self.host_experts(x, routing, experts)
        if experts not in self.stacks:
            by_kind = zip(*((mlp.up, mlp.gate, mlp.down) for mlp in experts.mlps), strict=True)
            self.stacks[experts] = [
                Stack([(self._matrix(each.weight, each.bias), each.scale) for each in layers]) for layers in by_kind
            ]
        (up, gate, down), top_k = self.stacks[experts], routing.shape[1] // 2
        schedule = Schedule.of(routing[:, :top_k].flatten(), len(experts.mlps))
        inner = self._gate(
            up.multiply(x, schedule, top_k), gate.multiply(x, schedule, top_k), experts.mlps[0].activation
        )
        results = down.multiply(inner, schedule, 1).view(len(x), top_k, x.shape[1])
        return (results * routing[:, top_k:, None]).sum(1)
