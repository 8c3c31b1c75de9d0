"""Qwen2 and Qwen2.5: biases on q, k and v, and perhaps a sliding window in the upper layers."""

from dataclasses import dataclass, replace

from braid.checkpoint import Config, WeightStore
from braid.checkpoint.gguf.translate import GgufConventions
from braid.core.batch import Batch
from braid.layers.attention import Attention, AttentionSpec
from braid.layers.block import Block, output_rows
from braid.layers.decoder import Decoder, DecoderSpec, layer_kinds
from braid.layers.mlp import DenseMlp, MlpSpec
from braid.layers.weights import rms_norm
from braid.models.family import Family
from braid.ops import Ops, Tensor
from braid.ops.sharding import RankLayout

_DEFAULT_WINDOW = 4096  # transformers', where the key is absent


@dataclass(frozen=True, kw_only=True)
class Qwen2Config:
    decoder: DecoderSpec
    attention: list[AttentionSpec]  # by layer
    mlp: MlpSpec

    @classmethod
    def read(cls, config: Config) -> "Qwen2Config":
        attention = replace(AttentionSpec.read(config), has_qkv_bias=True, has_output_bias=False)
        windows = read_windows(config, first_window_layer=config.integer("max_window_layers", 28, low=0))
        return cls(
            decoder=DecoderSpec.read(config),
            attention=[replace(attention, window=window) for window in windows],
            mlp=MlpSpec.read(config),
        )


def read_windows(config: Config, first_window_layer: int) -> list[int | None]:
    """Returns each layer's window, or None for one that sees all keys. Qwen3's configs say it in the same way."""
    is_null = "sliding_window" in config.values and "sliding_window" not in config
    if is_null or not config.flag("use_sliding_window", False):
        return [None] * DecoderSpec.read(config).num_layers

    def default_kind(number: int) -> str:
        return "sliding_attention" if number >= first_window_layer else "full_attention"

    window = config.integer("sliding_window", _DEFAULT_WINDOW)
    kinds = layer_kinds(config, "layer_types", ("full_attention", "sliding_attention"), default_kind)
    return [window if kind == "sliding_attention" else None for kind in kinds]


class Qwen2Block(Block):
    def __init__(self, weights: WeightStore, config: Qwen2Config, layout: RankLayout, number: int) -> None:
        self.attention = Attention(weights.scope("self_attn"), config.attention[number], layout)
        self.mlp = DenseMlp(weights.scope("mlp"), config.mlp, layout)
        self.input_norm = rms_norm(weights.scope("input_layernorm"), config.decoder.norm)
        self.mlp_norm = rms_norm(weights.scope("post_attention_layernorm"), config.decoder.norm)

    def __call__(self, ops: Ops[Tensor], x: Tensor, batch: Batch) -> Tensor:
        mixed = self.attention(ops, ops.norm(x, self.input_norm), batch)
        x = ops.add(output_rows(ops, x, batch), mixed, 1.0)
        return ops.add(x, self.mlp(ops, ops.norm(x, self.mlp_norm)), 1.0)


def build(weights: WeightStore, keys: Config, layout: RankLayout) -> Decoder:
    config = Qwen2Config.read(keys)
    return Decoder(weights, config.decoder, layout, lambda layer, number: Qwen2Block(layer, config, layout, number))


FAMILIES = (Family(model_type="qwen2", build=build, gguf=GgufConventions(architecture="qwen2")),)
