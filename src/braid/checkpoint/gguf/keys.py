"""GGUF's keys as llama.cpp's loader reads them: lists by layer, RoPE, and those that must not pass unremarked."""

import logging
from collections.abc import Collection
from typing import Any

from braid.checkpoint.config import Config
from braid.checkpoint.weight import Weight
from braid.errors import BraidError

logger = logging.getLogger("braid")

# Each may be one number, or a list with one for each layer, in which 0 stands for a layer without such a part.
BY_LAYER = (
    "attention.head_count",
    "attention.head_count_kv",
    "feed_forward_length",
    "expert_feed_forward_length",
    "expert_used_count",
)

_ZERO_MEANS_ABSENT = (
    "attention.scale",
    "embedding_scale",
    "expert_gating_func",
    "expert_group_count",
    "expert_group_used_count",
    "expert_weights_scale",
    "residual_scale",
    "rope.scale_linear",
    "rope.scaling.factor",
    "rope.scaling.original_context_length",
)

# Keys of other architectures, which llama.cpp reads for those alone, each with the values that would change nothing.
_FOREIGN: dict[str, tuple[float, ...]] = {
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.scale": (),
    "attn_logit_softcapping": (0,),
    "embedding_scale": (1,),
    "expert_weights_scale": (1,),
    "final_logit_softcapping": (0,),
    "logit_scale": (0, 1),
    "residual_scale": (1,),
    "rope.scaling.alpha": (0, 1),
    # The converter stores a whole amplitude here, or a factor of the usual one, and the file does not say which.
    "rope.scaling.yarn_attn_factor": (),
    "rope.scaling.yarn_ext_factor": (-1, 1),
    "rope.scaling.yarn_log_multiplier": (0,),
    "router_logit_softcapping": (0,),
    "swiglu_clamp_exp": (0,),
    "swiglu_clamp_shexp": (0,),
}
_ROPE_KEYS = {
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "amplitude_factor": "rope.scaling.attn_factor",
}
_ROPE_TENSORS = {
    "divisors": "rope_freqs.weight",
    "long_factor": "rope_factors_long.weight",
    "short_factor": "rope_factors_short.weight",
}


def model_keys(metadata: Config, architecture: str) -> Config:
    """Returns a file's keys without the architecture's name in front, and with one number where all layers agree."""
    names = [key for key in metadata.values if not key.startswith("tokenizer.")]  # the vocabulary stays packed
    values = {key.removeprefix(f"{architecture}."): metadata.values[key] for key in names}
    for key in BY_LAYER:
        if isinstance(values.get(key), list):
            distinct = set(values[key]) - {0}
            if len(distinct) <= 1:
                values[key] = next(iter(distinct), None)
    for key in _ZERO_MEANS_ABSENT:
        if values.get(key) == 0:
            del values[key]
    return Config(values, metadata.source)


def refuse_list(keys: Config, key: str) -> None:
    """Refuses a key whose value differs from layer to layer."""
    if isinstance(keys.values.get(key), list):
        raise BraidError(f"{keys.source}: {key} differs from layer to layer, which is not supported for this family")


def check_unread_keys(keys: Config, read: Collection[str]) -> None:
    """Refuses a key that is not among those read and that llama.cpp would apply, and warns of those that it ignores."""
    if "expert_group_count" not in read and keys.integer("expert_group_count", 1) > 1:
        raise BraidError(f"{keys.source}: expert_group_count is not supported for this family")
    for key, harmless in _FOREIGN.items():
        if key in keys and key not in read:
            value = keys.values[key]
            entries = value if isinstance(value, list) else [value]
            if not all(entry in harmless for entry in entries):
                logger.warning("%s: %s is ignored for this architecture, as it is by llama.cpp", keys.source, key)


def rope_parameters(keys: Config, tensors: dict[str, Weight], head_width: int) -> dict[str, Any]:
    """Returns transformers' `rope_parameters`, and takes RoPE's tensors out of the file's."""
    rope = {ours: keys.values.get(theirs) for ours, theirs in _ROPE_KEYS.items()}
    for ours, theirs in _ROPE_TENSORS.items():
        if theirs in tensors:
            rope[ours] = tensors.pop(theirs).to_floats().ravel().tolist()
    rope["factor"] = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 1.0))
    rope_type = keys.text("rope.scaling.type", "linear")  # early files have a factor alone
    if rope_type == "none" or (rope_type == "linear" and rope["factor"] == 1):
        rope_type = "divisors" if "divisors" in rope else "default"
    elif rope_type == "longrope":
        rope["attention_factor"] = 1.0  # all of it is in attn_factor
    rope["rope_type"] = rope_type
    rope["partial_rotary_factor"] = rotary_factor(keys.integer("rope.dimension_count", head_width), head_width)
    return rope


def rotary_factor(rotary_width: int, head_width: int) -> float:
    """Returns the `partial_rotary_factor` that gives this width, once it is multiplied by the head's and truncated."""
    return (rotary_width + 0.5) / head_width
