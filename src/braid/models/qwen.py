"""Qwen2 is Llama with biases on q, k and v. Qwen3 has a norm on each q and k head instead, and Qwen3-MoE experts."""

from collections.abc import Container
from dataclasses import replace

from braid.checkpoint import Config, WeightStore
from braid.layers.attention import Attention, AttentionSpec
from braid.layers.decoder import Decoder, FeedForward, Mixer, layer_kinds, layer_numbers
from braid.layers.feed_forward import DenseMlp, MixtureOfExperts
from braid.ops import Router
from braid.ops.sharding import RankLayout


def build_qwen2(weights: WeightStore, config: Config, layout: RankLayout) -> Decoder:
    return _build(weights, config, layout, replace(AttentionSpec.read(config), qkv_bias=True, output_bias=False))


def build_qwen3(weights: WeightStore, config: Config, layout: RankLayout) -> Decoder:
    return _build(
        weights, config, layout, replace(AttentionSpec.read(config.with_defaults(head_dim=128)), qk_norm=True)
    )


def build_qwen3_moe(weights: WeightStore, config: Config, layout: RankLayout) -> Decoder:
    return _build(weights, config, layout, replace(AttentionSpec.read(config), qk_norm=True), sparse_layers(config))


def build_qwen3_omni(weights: WeightStore, config: Config, layout: RankLayout) -> Decoder:
    """The thinker. Its three-dimensional RoPE is the plain one when there is only text."""
    return build_qwen3_moe(weights, config.with_defaults(norm_topk_prob=True, rope_theta=1e6), layout)


def sparse_layers(config: Config) -> set[int]:
    step = config.integer("decoder_sparse_step", 1)
    dense = config.with_defaults(mlp_only_layers=[]).items("mlp_only_layers", int)
    return set(layer_numbers(config)[step - 1 :: step]) - set(dense)


def mixture(weights: WeightStore, config: Config, layout: RankLayout) -> MixtureOfExperts:
    count = config.integer("num_local_experts" if "num_local_experts" in config else "num_experts")
    router = Router(config.integer("num_experts_per_tok"), config.flag("norm_topk_prob", False))
    return MixtureOfExperts(weights, config, layout, count, config.integer("moe_intermediate_size"), router)


def _build(
    weights: WeightStore, config: Config, layout: RankLayout, spec: AttentionSpec, sparse: Container[int] = ()
) -> Decoder:
    specs = [spec for _ in layer_numbers(config)]
    if config.flag("use_sliding_window", False) and "sliding_window" in config:
        first = 0 if sparse else config.integer("max_window_layers", 28, low=0)
        is_window = layer_kinds(config, "layer_types", ("full_attention", "sliding_attention"), lambda n: n >= first)
        specs = [replace(spec, window=config.integer("sliding_window")) if each else spec for each in is_window]

    def halves(layer: WeightStore, number: int) -> tuple[Mixer, FeedForward]:
        mlp = (mixture if number in sparse else DenseMlp)(layer.scope("mlp"), config, layout)
        return Attention(layer.scope("self_attn"), config, layout, specs[number]), mlp

    return Decoder(weights, config, layout, halves)
