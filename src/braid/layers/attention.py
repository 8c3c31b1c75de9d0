"""Grouped-query attention."""

from dataclasses import dataclass

from braid.batch import Batch
from braid.checkpoint import Config, WeightStore
from braid.errors import BraidError
from braid.layers.parts import linear, norm, some_inputs, some_outputs
from braid.layers.rope import build_rope, rope_parameters
from braid.ops import KVState, Ops, Rope, Tensor
from braid.parallel import RankLayout

MAX_HEAD_WIDTH = 4096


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

    @classmethod
    def read(cls, config: Config) -> "AttentionSpec":
        num_heads, bias = config.integer("num_attention_heads", high=1024), config.flag("attention_bias", False)
        width = config.integer("head_dim", config.integer("hidden_size") // num_heads, high=MAX_HEAD_WIDTH)
        return cls(
            num_heads=num_heads,
            num_kv_heads=config.integer("num_key_value_heads", num_heads),
            key_width=width,
            value_width=width,
            scale=width**-0.5,
            rope=build_rope(rope_parameters(config), width),
            qkv_bias=bias,
            output_bias=bias,
        )


class Attention:
    def __init__(self, weights: WeightStore, config: Config, layout: RankLayout, spec: AttentionSpec) -> None:
        if spec.num_heads % spec.num_kv_heads:
            raise BraidError(f"{config.source}: {spec.num_heads} query heads cannot share {spec.num_kv_heads} KV heads")
        hidden = config.integer("hidden_size")
        self.spec = spec
        self.qkv = [
            some_outputs(
                linear(weights.scope(name), heads * width, hidden, spec.qkv_bias), layout.share(heads, "heads", width)
            )
            for name, heads, width in (
                ("q_proj", spec.num_heads, spec.key_width),
                ("k_proj", spec.num_kv_heads, spec.key_width),
                ("v_proj", spec.num_kv_heads, spec.value_width),
            )
        ]
        self.o_proj = some_inputs(
            linear(weights.scope("o_proj"), hidden, spec.num_heads * spec.value_width, spec.output_bias),
            layout.share(spec.num_heads, "heads", spec.value_width),
        )
        if spec.qk_norm:
            self.q_norm = norm(weights.scope("q_norm"), config, spec.key_width)
            self.k_norm = norm(weights.scope("k_norm"), config, spec.key_width)
        self.state = KVState(len(layout.share(spec.num_kv_heads, "heads")), spec.key_width, spec.value_width)

    def __call__(self, ops: Ops[Tensor], x: Tensor, batch: Batch) -> Tensor:
        q, k, v = ops.linear(x, *self.qkv)
        if self.spec.qk_norm:
            q, k = ops.norm(q, self.q_norm), ops.norm(k, self.k_norm)
        q, k = ops.rope(q, self.spec.rope, batch), ops.rope(k, self.spec.rope, batch)
        (y,) = ops.linear(ops.attention(q, k, v, self.state, batch, self.spec.scale), self.o_proj)
        return ops.all_reduce(y)
