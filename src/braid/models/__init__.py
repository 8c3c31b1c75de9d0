"""The model families. Building one reads no weights: it checks their names and shapes, and keeps them lazy."""

from collections.abc import Callable

from braid.checkpoint import Checkpoint, Config, WeightStore, open_checkpoint
from braid.layers.decoder import Decoder
from braid.models import granite, llama, mimo, qwen, qwen3_next
from braid.ops.sharding import RankLayout

__all__ = ["build_model", "open_checkpoint"]

FAMILIES: dict[str, Callable[[WeightStore, Config, RankLayout], Decoder]] = {
    "llama": llama.build,
    "qwen2": qwen.build_qwen2,
    "qwen3": qwen.build_qwen3,
    "qwen3_moe": qwen.build_qwen3_moe,
    "qwen3_omni_moe": qwen.build_qwen3_omni,
    "qwen3_next": qwen3_next.build,
    "qwen3_5": qwen3_next.build,
    "qwen3_5_moe": qwen3_next.build,
    "mimo_v2_flash": mimo.build,
    "granite": granite.build,
    "granitemoe": granite.build,
}


def build_model(checkpoint: Checkpoint, layout: RankLayout) -> Decoder:
    build = FAMILIES[checkpoint.config.choice("model_type", tuple(FAMILIES))]
    model = build(checkpoint.weights, checkpoint.config, layout)
    checkpoint.weights.check_all_taken()
    return model
