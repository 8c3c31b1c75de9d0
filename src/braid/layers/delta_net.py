"""Gated DeltaNet: a short convolution, then a matrix of associations that each token decays, corrects and reads."""

import numpy as np

from braid.checkpoint import Config, WeightStore
from braid.core.batch import Batch
from braid.errors import BraidError
from braid.layers.sharded import Inputs, Rows, head_rows, needed_heads, some_outputs
from braid.layers.weights import linear
from braid.ops import Conv, DeltaRule, Linear, Norm, Ops, State, Tensor
from braid.ops.sharding import RankLayout


def _parts(widths: list[int], num_groups: int = 1) -> list[Rows]:
    """The rows of each part of a fused matrix that is made of groups, each with an equal piece of every part."""
    rows = np.arange(sum(widths)).reshape(num_groups, -1)
    return [part.ravel() for part in np.split(rows, np.cumsum(widths[:-1]) // num_groups, axis=1)]


def _projections(weights: WeightStore, hidden: int, widths: list[int], num_key_heads: int) -> list[tuple[Linear, Rows]]:
    """Where q, k, v, z, b and a are stored. Qwen3-Next groups them by key head, and Qwen3.5 does not."""

    def stored(name: str, parts: slice, num_groups: int = 1) -> list[tuple[Linear, Rows]]:
        layer = linear(weights.scope(name), sum(widths[parts]), hidden)
        return [(layer, rows) for rows in _parts(widths[parts], num_groups)]

    if weights.has_module("in_proj_qkvz"):
        qkvz = stored("in_proj_qkvz", slice(0, 4), num_key_heads)
    else:
        qkvz = stored("in_proj_qkv", slice(0, 3)) + stored("in_proj_z", slice(3, 4))
    if weights.has_module("in_proj_ba"):
        return qkvz + stored("in_proj_ba", slice(4, 6), num_key_heads)
    return qkvz + stored("in_proj_b", slice(4, 5)) + stored("in_proj_a", slice(5, 6))


class DeltaNet:
    def __init__(self, weights: WeightStore, config: Config, layout: RankLayout) -> None:
        hidden, num_taps = config.integer("hidden_size"), config.integer("linear_conv_kernel_dim", 4, low=2, high=8)
        key_heads, value_heads, key_width, value_width = (
            config.integer(f"linear_{key}", high=512)
            for key in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
        )
        if value_heads % key_heads:
            raise BraidError(f"{config.source}: {value_heads} value heads cannot share {key_heads} key heads")
        config.choice("hidden_act", ("silu",), "silu")  # the convolution's too
        tiled = config.flag("linear_tiled_value_heads", False)
        values = layout.heads(value_heads, "DeltaNet value heads")
        keys = needed_heads([head % key_heads if tiled else head * key_heads // value_heads for head in values], tiled)
        widths = [key_heads * key_width] * 2 + [value_heads * value_width] * 2 + [value_heads] * 2
        own = [head_rows(keys, key_width)] * 2 + [head_rows(values, value_width)] * 2 + [head_rows(values, 1)] * 2

        self.projections = [
            some_outputs(layer, rows[mine])
            for (layer, rows), mine in zip(_projections(weights, hidden, widths, key_heads), own, strict=True)
        ]
        taps = weights.take("conv1d.weight", sum(widths[:3]), 1, num_taps)
        self.convs = [Conv(taps.reorder(rows[mine])) for rows, mine in zip(_parts(widths[:3]), own[:3], strict=True)]
        self.rule = DeltaRule(
            num_key_heads=len(keys),
            key_width=key_width,
            value_width=value_width,
            rates=weights.take("A_log", value_heads).map(np.exp).slice_columns(values),
            rate_biases=weights.take("dt_bias", value_heads).slice_columns(values),
            tiled=tiled,
        )
        self.norm = Norm(weights.take("norm.weight", value_width), config.number("rms_norm_eps", 1e-6, low=0))
        self.out_proj = Inputs(linear(weights.scope("out_proj"), hidden, widths[2]), layout)
        self.states: list[State] = [*self.convs, self.rule]

    def __call__(self, ops: Ops[Tensor], x: Tensor, batch: Batch, is_last: bool) -> Tensor:
        *qkv, z, b, a = ops.linear(x, *self.projections)
        q, k, v = (ops.causal_conv(each, conv, batch) for each, conv in zip(qkv, self.convs, strict=True))
        y = ops.delta_rule(q, k, v, a, b, self.rule, batch)
        y = ops.silu_gate(ops.norm(y, self.norm), z)
        return self.out_proj(ops, ops.take_logit_rows(y, batch) if is_last else y)
