"""Grouped-query attention, with the extras that families add to it."""

from dataclasses import dataclass

import numpy as np

from braid.checkpoint import Config, Weight, WeightStore
from braid.checkpoint.formats import Floats
from braid.core.batch import Batch
from braid.errors import BraidError
from braid.layers.rope import build_rope, rope_parameters
from braid.layers.sharded import Inputs, head_rows, needed_heads, some_outputs
from braid.layers.weights import linear, norm
from braid.ops import KVState, Linear, Ops, Rope, State, Tensor
from braid.ops.sharding import RankLayout

MAX_HEADS, MAX_HEAD_WIDTH = 1024, 4096


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    num_heads: int
    num_kv_heads: int
    key_width: int
    value_width: int
    scale: float
    rope: Rope
    qkv_bias: bool
    output_bias: bool
    qk_norm: bool = False
    output_gate: bool = False  # q_proj holds [query | gate] for each head
    value_scale: float = 1.0
    window: int | None = None
    sinks: bool = False
    input_width: int | None = None  # if not the hidden size
    first_position: int = 0

    @classmethod
    def read(cls, config: Config) -> "AttentionSpec":
        num_heads, bias = config.integer("num_attention_heads", high=MAX_HEADS), config.flag("attention_bias", False)
        width = config.integer("head_dim", config.integer("hidden_size") // num_heads, high=MAX_HEAD_WIDTH)
        return cls(
            num_heads=num_heads,
            num_kv_heads=config.integer("num_key_value_heads", num_heads),
            key_width=width,
            value_width=config.integer("v_head_dim", width, high=MAX_HEAD_WIDTH),
            scale=width**-0.5,
            rope=build_rope(rope_parameters(config), width),
            qkv_bias=bias,
            output_bias=bias,
        )


def _cache_scales(weights: WeightStore, name: str, num_heads: int, own: list[int]) -> Weight | None:
    """They are read, and so checked, only for an FP8 cache."""
    if (stored := weights.take_numbers(name)) is None:
        return None

    def for_each_head(scales: Floats) -> Floats:
        if len(scales) not in (1, num_heads) or not (np.isfinite(scales) & (scales > 0)).all():
            raise BraidError(f"{weights.source}: {stored.name} must be one positive number, or one for each KV head")
        return np.broadcast_to(scales, num_heads)[own]

    return stored.map(for_each_head, (len(own),))


class Attention:
    def __init__(self, weights: WeightStore, config: Config, layout: RankLayout, spec: AttentionSpec) -> None:
        if spec.num_heads % spec.num_kv_heads:
            raise BraidError(f"{config.source}: {spec.num_heads} query heads cannot share {spec.num_kv_heads} KV heads")
        hidden, heads = config.integer("hidden_size"), layout.heads(spec.num_heads, "attention heads")
        kv_heads = needed_heads([head * spec.num_kv_heads // spec.num_heads for head in heads])

        def whole(name: str, num_outputs: int, scale: float = 1.0) -> Linear:
            return linear(weights.scope(name), num_outputs, spec.input_width or hidden, spec.qkv_bias, scale)

        self.spec, step = spec, 2 if spec.output_gate else 1
        queries = whole("q_proj", spec.num_heads * step * spec.key_width)
        self.projections = [
            some_outputs(queries, head_rows([step * head + half for head in heads], spec.key_width))
            for half in range(step)
        ]
        for name, width, scale in (("k_proj", spec.key_width, 1.0), ("v_proj", spec.value_width, spec.value_scale)):
            self.projections.append(
                some_outputs(whole(name, spec.num_kv_heads * width, scale), head_rows(kv_heads, width))
            )
        self.o_proj = Inputs(
            linear(weights.scope("o_proj"), hidden, spec.num_heads * spec.value_width, spec.output_bias), layout
        )
        self.q_norm, self.k_norm = (
            norm(weights.scope(name), config, spec.key_width) if spec.qk_norm else None for name in ("q_norm", "k_norm")
        )
        self.sinks = weights.take("attention_sink_bias", spec.num_heads).slice_columns(heads) if spec.sinks else None
        key_scales, value_scales = (
            _cache_scales(weights, f"{side}_scale", spec.num_kv_heads, kv_heads) for side in "kv"
        )
        self.state = KVState(
            len(kv_heads), spec.key_width, spec.value_width, spec.window, key_scales, value_scales, spec.first_position
        )
        self.states: list[State] = [self.state]

    def __call__(self, ops: Ops[Tensor], x: Tensor, batch: Batch, is_last: bool) -> Tensor:
        if is_last:
            q, *gate = ops.linear(ops.take_logit_rows(x, batch), *self.projections[:-2])
            k, v = ops.linear(x, *self.projections[-2:])
        else:
            q, *gate, k, v = ops.linear(x, *self.projections)
        q, k = ops.rope(q, self.spec.rope, batch, self.q_norm), ops.rope(k, self.spec.rope, batch, self.k_norm)
        y = ops.attention(q, k, v, self.state, batch, self.spec.scale, self.sinks)
        return self.o_proj(ops, ops.sigmoid_gate(y, *gate) if gate else y)
