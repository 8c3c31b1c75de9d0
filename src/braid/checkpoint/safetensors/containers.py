"""Finds the text model in a checkpoint that may hold other stages too."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from braid.checkpoint.config import Config
from braid.checkpoint.formats import Indices
from braid.checkpoint.safetensors.packed import ScaleRows, stored_array
from braid.checkpoint.weight import Weight

_TEXT_MODELS = {  # a container's model type: where its text config is, and the family that runs it
    "qwen3_5": (("text_config",), "qwen3_5"),
    "qwen3_5_text": ((), "qwen3_5"),
    "qwen3_5_moe": (("text_config",), "qwen3_5_moe"),
    "qwen3_5_moe_text": ((), "qwen3_5_moe"),
    "qwen3_omni_moe": (("thinker_config", "text_config"), "qwen3_omni_moe"),
    "qwen3_omni_moe_thinker": (("text_config",), "qwen3_omni_moe"),
    "qwen3_omni_moe_text": ((), "qwen3_omni_moe"),
}

# What stands for the model's "model." and for the top level. Told from the tensors: configs do not say.
_PREFIXES = (("model.", ""), ("model.language_model.", ""), ("thinker.model.", "thinker."))

MTP_PART = "the MTP head"
OTHER_PARTS = {
    "the vision encoder": ("model.visual.", "visual.", "thinker.visual."),
    "the audio encoder": ("audio_tower.", "thinker.audio_tower."),
    "the speech stages": ("talker.", "code2wav."),
    MTP_PART: ("mtp.", "model.mtp."),
}

_RESPELLINGS = {  # by model type: the end of the name that models use, and the end that is stored
    "granitemoe": {
        "mlp.gate.weight": "block_sparse_moe.router.layer.weight",
        "mlp.experts.gate_up_proj": "block_sparse_moe.input_linear.weight",
        "mlp.experts.down_proj": "block_sparse_moe.output_linear.weight",
    },
}


def text_config(config: Config, overrides: Mapping[str, Any]) -> Config:
    """An override may name a key of the text config by itself, or inside the container's keys."""
    config = config.overridden(overrides)
    path, family = _TEXT_MODELS.get(config.text("model_type"), ((), config.text("model_type")))
    text, outer = config, dict[str, Any]()
    for key in path:
        outer |= {name: text.values[name] for name in ("tie_word_embeddings", "quantization_config") if name in text}
        text = text.section(key) if key in text else text
    text = Config({"eos_token_id": config.values.get("eos_token_id"), **text.values, **outer}, text.source)
    return text.overridden({**overrides, "model_type": family})


def name_map(config: Config, stored: Collection[str]) -> Callable[[str], str]:
    """From the names that models use to the stored ones."""
    found = (pair for pair in _PREFIXES if any(name.startswith(f"{pair[0]}layers.") for name in stored))
    (inner, top), respellings = next(found, _PREFIXES[0]), _RESPELLINGS.get(config.text("model_type"), {})

    def stored_name(name: str) -> str:
        for used, respelled in respellings.items():
            if name.endswith(used):
                name = name.removesuffix(used) + respelled
        return inner + name.removeprefix("model.") if name.startswith("model.") else top + name

    return stored_name


def mimo_scales(config: Config, layers: Mapping[str, Mapping[str, Weight]], name: str) -> ScaleRows | None:
    """MiMo's full-attention layers were quantized in blocks of 128 rows with each head's V right under its K. So every
    head has K scales of its own, and the last of them covers the first rows of V too."""
    attention, _, projection = name.rpartition(".")
    if config.text("model_type") != "mimo_v2_flash" or projection not in ("k_proj", "v_proj"):
        return None
    keys, values = (layers.get(f"{attention}.{side}_proj", {}) for side in "kv")
    if not all({"weight", "weight_scale_inv"} <= each.keys() for each in (keys, values)):
        return None
    key_scales, value_scales = keys["weight_scale_inv"], values["weight_scale_inv"]
    key_width, value_width = config.integer("head_dim", 192), config.integer("v_head_dim", 128)
    heads, num_key_blocks = keys["weight"].num_rows // key_width, -(-key_width // 128)
    num_value_blocks = -(-(key_width + value_width) // 128) - num_key_blocks
    if (
        not heads * num_key_blocks == key_scales.num_rows != -(-heads * key_width // 128)
        or value_scales.shape != (heads * num_value_blocks, key_scales.num_columns)
        or value_scales.format != key_scales.format
        or values["weight"].num_rows != heads * value_width
    ):
        return None

    def rows(numbers: Indices) -> NDArray[Any]:
        by_head = np.hstack(
            [stored_array(each).reshape(heads, -1, each.num_columns) for each in (key_scales, value_scales)]
        )
        head, row = np.divmod(numbers, key_width if projection == "k_proj" else value_width)
        return np.asarray(by_head[head, (row + key_width * (projection == "v_proj")) // 128])

    return rows
