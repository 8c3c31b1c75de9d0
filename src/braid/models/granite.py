"""Granite is Llama with four constant multipliers. Granite MoE has experts in every layer."""

from dataclasses import replace

from braid.checkpoint import Config, WeightStore
from braid.layers.attention import Attention, AttentionSpec
from braid.layers.decoder import Decoder, FeedForward, Mixer
from braid.layers.feed_forward import DenseMlp, MixtureOfExperts
from braid.ops import Router
from braid.ops.sharding import RankLayout


def build(weights: WeightStore, config: Config, layout: RankLayout) -> Decoder:
    spec = replace(AttentionSpec.read(config), scale=config.number("attention_multiplier", 1.0))

    def halves(layer: WeightStore, _: int) -> tuple[Mixer, FeedForward]:
        attention = Attention(layer.scope("self_attn"), config, layout, spec)
        if config.text("model_type") == "granite":
            return attention, DenseMlp(layer.scope("mlp"), config, layout)
        # A softmax over the chosen logits is the whole softmax, renormalized.
        router = Router(config.integer("num_experts_per_tok"), renormalize=True)
        count, width = config.integer("num_local_experts"), config.integer("intermediate_size")
        return attention, MixtureOfExperts(layer.scope("mlp"), config, layout, count, width, router)

    return Decoder(
        weights,
        config,
        layout,
        halves,
        embedding_scale=config.number("embedding_multiplier", 1.0),
        residual_scale=config.number("residual_multiplier", 1.0),
        logit_scale=1 / config.number("logits_scaling", 1.0),
    )
