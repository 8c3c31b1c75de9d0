"""MiMo-V2-Flash: narrow windows with sinks in most layers, full attention in the rest, and a sigmoid router.

Its config comes with the publisher's keys or with transformers'.
"""

from dataclasses import replace

from braid.checkpoint import Config, WeightStore
from braid.layers.attention import Attention, AttentionSpec
from braid.layers.decoder import Decoder, FeedForward, Layer, Mixer, layer_kinds
from braid.layers.feed_forward import DenseMlp, MixtureOfExperts
from braid.layers.weights import linear, norm
from braid.models.heads.mtp import MtpLayer
from braid.ops import Router
from braid.ops.sharding import RankLayout


def _attention_spec(config: Config, windowed: bool) -> AttentionSpec:
    values, rope = config.values, config.section("rope_parameters")
    if "full_attention" in rope:
        rope = rope.section("sliding_attention" if windowed else "full_attention")
    own = {"rope_parameters": rope.values}
    if windowed:
        heads = ("num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim")
        doubled = {"swa_num_key_value_heads": 2 * config.integer("num_key_value_heads")}
        own |= {key: config.with_defaults(**doubled).values.get(f"swa_{key}", values.get(key)) for key in heads}
        own |= {"rope_theta": values.get("swa_rope_theta", 1e4)}
    # The publisher's key counts the earlier tokens that are seen, and transformers' the query's own too.
    window = (
        config.integer("sliding_window_size") + 1
        if "sliding_window_size" in config
        else config.integer("sliding_window", 129)
    )
    return replace(
        AttentionSpec.read(Config({**values, **own}, config.source)),
        output_bias=False,
        value_scale=config.number("attention_value_scale", 1.0),
        window=window if windowed else None,
        sinks=config.flag("add_swa_attention_sink_bias" if windowed else "add_full_attention_sink_bias", windowed),
    )


def _mixture(weights: WeightStore, config: Config, layout: RankLayout) -> MixtureOfExperts:
    config.choice("scoring_func", ("sigmoid",), "sigmoid")
    count = config.integer("n_routed_experts")
    router = Router(
        config.integer("num_experts_per_tok"),
        config.flag("norm_topk_prob", True),
        sigmoid=True,
        bias=weights.take("gate.e_score_correction_bias", count),
        num_groups=(num_groups := config.integer("n_group", 1)),
        top_groups=config.integer("topk_group", 1, high=num_groups),
        scale=config.number("routed_scaling_factor", 1.0),
    )
    return MixtureOfExperts(weights, config, layout, count, config.integer("moe_intermediate_size"), router)


def _with_defaults(config: Config) -> Config:
    return config.with_defaults(
        attention_value_scale=None if "attention_value_scale" in config.values else 0.707,  # null means none
        head_dim=192,
        v_head_dim=128,
        rms_norm_eps=config.number("layernorm_epsilon", 1e-5),
        rope_theta=5e6,
        partial_rotary_factor=0.334,
        layer_types=config.values.get("hybrid_layer_pattern"),
        mlp_layer_types=None
        if isinstance(config.values.get("moe_layer_freq"), int)
        else config.values.get("moe_layer_freq"),
    )


def build(weights: WeightStore, config: Config, layout: RankLayout) -> Decoder:
    config = _with_defaults(config)
    is_window = layer_kinds(
        config, "layer_types", ("full_attention", "sliding_attention"), lambda n: n > 0 and n % 6 != 5
    )
    period = config.integer("moe_layer_freq") if isinstance(config.values.get("moe_layer_freq"), int) else 0
    is_sparse = layer_kinds(
        config, "mlp_layer_types", ("dense", "sparse"), lambda n: n % period == 0 if period else n > 0
    )
    specs = [_attention_spec(config, windowed) for windowed in (False, True)]

    def halves(layer: WeightStore, number: int) -> tuple[Mixer, FeedForward]:
        attention = Attention(layer.scope("self_attn"), config, layout, specs[is_window[number]])
        return attention, (_mixture if is_sparse[number] else DenseMlp)(layer.scope("mlp"), config, layout)

    return Decoder(weights, config, layout, halves)


def build_mtp(weights: WeightStore, config: Config, layout: RankLayout) -> list[MtpLayer]:
    """Window layers with a dense MLP. Configs do not say how many there are."""
    config, hidden, layers = _with_defaults(config), config.integer("hidden_size"), list[MtpLayer]()
    while (block := weights.scope(f"model.mtp.layers.{len(layers)}")).has_module("eh_proj") or not layers:
        spec = replace(_attention_spec(config, windowed=True), first_position=len(layers) + 1)
        names = ("enorm", "hnorm", "input_layernorm", "pre_mlp_layernorm", "final_layernorm")
        embedding_norm, hidden_norm, input_norm, mlp_norm, final_norm = (
            norm(block.scope(name), config, hidden) for name in names
        )
        attention = Attention(block.scope("self_attn"), config, layout, spec)
        layer = Layer(input_norm, attention, mlp_norm, DenseMlp(block.scope("mlp"), config, layout))
        layers.append(
            MtpLayer(embedding_norm, hidden_norm, linear(block.scope("eh_proj"), hidden, 2 * hidden), layer, final_norm)
        )
    return layers
