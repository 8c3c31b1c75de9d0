"""Finds the text model in a checkpoint that may hold other stages too."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from braid.checkpoint.config import Config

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
