"""Qwen3-Next and Qwen3.5: Gated DeltaNet in most layers, and gated attention in the rest.

Their norms are zero-centred, except DeltaNet's own. The mixture of experts has a shared one with a gate.
"""

from dataclasses import replace

from braid.checkpoint import Config, WeightStore
from braid.layers.attention import Attention, AttentionSpec
from braid.layers.decoder import Decoder, FeedForward, Mixer, layer_kinds
from braid.layers.delta_net import DeltaNet
from braid.layers.feed_forward import DenseMlp
from braid.models.qwen import mixture, sparse_layers
from braid.parallel import RankLayout


def build(weights: WeightStore, config: Config, layout: RankLayout) -> Decoder:
    config = config.with_defaults(
        head_dim=256, partial_rotary_factor=0.25, norm_topk_prob=True, zero_centred_norms=True
    )
    spec = replace(AttentionSpec.read(config), qk_norm=True, output_gate=True)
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

    return Decoder(weights, config, halves)
