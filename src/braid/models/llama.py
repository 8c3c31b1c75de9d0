"""Llama, and the models that are published under its name, such as SmolLM."""

from braid.checkpoint import Config, WeightStore
from braid.layers.attention import Attention, AttentionSpec
from braid.layers.decoder import Decoder, FeedForward, Mixer
from braid.layers.feed_forward import DenseMlp
from braid.ops.sharding import RankLayout


def build(weights: WeightStore, config: Config, layout: RankLayout) -> Decoder:
    spec = AttentionSpec.read(config)

    def halves(layer: WeightStore, _: int) -> tuple[Mixer, FeedForward]:
        return Attention(layer.scope("self_attn"), config, layout, spec), DenseMlp(layer.scope("mlp"), config, layout)

    return Decoder(weights, config, layout, halves)
