"""Qwen3-Next and Qwen3.5: Gated DeltaNet in most layers, and gated attention in the rest.

Their norms are zero-centred, except DeltaNet's own. The mixture of experts has a shared one with a gate.
"""

from dataclasses import replace

from braid.checkpoint import Config, WeightStore
from braid.layers.attention import Attention, AttentionSpec
from braid.layers.decoder import Decoder, FeedForward, Layer, Mixer, layer_kinds
from braid.layers.delta_net import DeltaNet
from braid.layers.feed_forward import DenseMlp
from braid.layers.weights import linear, norm
from braid.models.heads.mtp import MtpLayer
from braid.models.qwen import mixture, sparse_layers
from braid.ops.sharding import RankLayout


def _with_defaults(config: Config) -> Config:
    return config.with_defaults(head_dim=256, partial_rotary_factor=0.25, norm_topk_prob=True, zero_centred_norms=True)


def _attention_spec(config: Config) -> AttentionSpec:
    return replace(AttentionSpec.read(config), qk_norm=True, output_gate=True)


def build(weights: WeightStore, config: Config, layout: RankLayout) -> Decoder:
    config = _with_defaults(config)
    spec = _attention_spec(config)
    interval = config.integer("full_attention_interval", 4)
    is_full = layer_kinds(
        config, "layer_types", ("linear_attention", "full_attention"), lambda n: (n + 1) % interval == 0
    )
    sparse = set() if config.text("model_type") == "qwen3_5" else sparse_layers(config)

    def halves(layer: WeightStore, number: int) -> tuple[Mixer, FeedForward]:
        mlp = (mixture if number in sparse else DenseMlp)(layer.scope("mlp"), config, layout)
        if is_full[number]:
            return Attention(layer.scope("self_attn"), config, layout, spec), mlp
        return DeltaNet(layer.scope("linear_attn"), config, layout), mlp

    return Decoder(weights, config, layout, halves)


def build_mtp(weights: WeightStore, config: Config, layout: RankLayout) -> list[MtpLayer]:
    """One full-attention layer, which configs do not announce."""
    config, hidden, weights = _with_defaults(config), config.integer("hidden_size"), weights.scope("mtp")
    block = weights.scope("layers.0")
    attention = Attention(block.scope("self_attn"), config, layout, replace(_attention_spec(config), first_position=1))
    mlp = (mixture if block.has_module("mlp.gate") else DenseMlp)(block.scope("mlp"), config, layout)
    names = (
        "pre_fc_norm_embedding",
        "pre_fc_norm_hidden",
        "layers.0.input_layernorm",
        "layers.0.post_attention_layernorm",
        "norm",
    )
    embedding_norm, hidden_norm, input_norm, mlp_norm, final_norm = (
        norm(weights.scope(name), config, hidden) for name in names
    )
    layer = Layer(input_norm, attention, mlp_norm, mlp)
    return [MtpLayer(embedding_norm, hidden_norm, linear(weights.scope("fc"), hidden, 2 * hidden), layer, final_norm)]
