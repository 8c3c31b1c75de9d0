"""Undoes llama.cpp's converter: GGUF keys, values and row orders become transformers' again."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from braid.checkpoint.config import Config
from braid.checkpoint.gguf.names import stored_name
from braid.checkpoint.safetensors.containers import MTP_PART
from braid.checkpoint.store import WeightStore
from braid.checkpoint.weight import Weight

Tensors = dict[str, Weight]

_KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "hidden_act": "hidden_activation",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "v_head_dim": "attention.value_length",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
_ROPE_KEYS = {
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
}


def _common_config(keys: Config, tensors: Tensors) -> dict[str, Any]:
    config = {ours: keys.values.get(theirs) for ours, theirs in _KEYS.items()}
    head_dim = keys.integer(
        "attention.key_length", keys.integer("embedding_length") // keys.integer("attention.head_count")
    )
    rope = {ours: keys.values.get(theirs) for ours, theirs in _ROPE_KEYS.items()}
    rope["rope_type"] = keys.text("rope.scaling.type", "none").replace("none", "default")
    if "rope_freqs.weight" in tensors:
        rope |= {"rope_type": "divisors", "divisors": tensors.pop("rope_freqs.weight").to_floats().ravel().tolist()}
    # The half keeps the rotary width whole when the product is truncated.
    rope["partial_rotary_factor"] = (keys.integer("rope.dimension_count", head_dim) + 0.5) / head_dim
    embedding = tensors.get("token_embd.weight")
    return config | {
        "num_hidden_layers": keys.integer("block_count", high=4096) - keys.integer("nextn_predict_layers", 0, low=0),
        "head_dim": head_dim,
        "rope_parameters": rope,
        "vocab_size": embedding.num_rows if embedding else 1,  # the model reports the missing tensor
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_q.bias" in tensors or "blk.0.attn_qkv.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
    }


def _llama(keys: Config, config: Config, tensors: Tensors) -> dict[str, Any]:
    """The converter interleaves the halves of each q and k head, to turn adjacent pairs."""
    head_dim = config.integer("head_dim", high=4096)
    halves = np.concatenate([np.arange(0, head_dim, 2), np.arange(1, head_dim, 2)])
    for name, weight in tensors.items():
        if re.search(r"attn_[qk]\.(weight|bias)$", name) and weight.shape and weight.shape[0] % head_dim == 0:
            tensors[name] = weight.reorder((np.arange(0, weight.shape[0], head_dim)[:, None] + halves).ravel())
    return {}


def _layers_with(tensors: Tensors, name: str) -> list[int]:
    return [int(match[1]) for stored in tensors if (match := re.fullmatch(rf"blk\.(\d+)\.{name}\.weight", stored))]


def _qwen(keys: Config, config: Config, tensors: Tensors) -> dict[str, Any]:
    return {"norm_topk_prob": True, "mlp_only_layers": _layers_with(tensors, "ffn_up")}


def _qwen_hybrid(keys: Config, config: Config, tensors: Tensors) -> dict[str, Any]:
    """The converter adds the 1 to the norms, and stores -exp(A_log). For Qwen3.5 it also tiles the value heads, which
    stay so: the columns of a quantized matrix cannot be moved back."""
    for name, weight in list(tensors.items()):
        if name.endswith(".ssm_a"):
            tensors[name] = weight.map(lambda values: np.log(np.maximum(-values, 1e-38)))
        elif name.endswith(".post_attention_norm.weight"):
            tensors[name.replace("post_attention_norm", "ffn_norm")] = tensors.pop(name)
    kinds = None
    if "attention.recurrent_layers" in keys:
        kinds = [
            not each for each in keys.items("attention.recurrent_layers", int)[: config.integer("num_hidden_layers")]
        ]
    return _qwen(keys, config, tensors) | {
        "layer_types": kinds,
        "full_attention_interval": keys.values.get("full_attention_interval"),
        "zero_centred_norms": False,
        "linear_conv_kernel_dim": keys.integer("ssm.conv_kernel"),
        "linear_num_key_heads": keys.integer("ssm.group_count"),
        "linear_num_value_heads": keys.integer("ssm.time_step_rank"),
        "linear_key_head_dim": keys.integer("ssm.state_size"),
        "linear_value_head_dim": keys.integer("ssm.inner_size") // keys.integer("ssm.time_step_rank"),
        "linear_tiled_value_heads": config.text("model_type") != "qwen3_next",
    }


def _mimo(keys: Config, config: Config, tensors: Tensors) -> dict[str, Any]:
    layers = range(config.integer("num_hidden_layers"))
    is_window = keys.items("attention.sliding_window_pattern", int)  # of the MTP layers too
    stored = keys.values.get("attention.head_count_kv")
    counts = stored if isinstance(stored, list) else [stored] * len(is_window)
    kv_heads = {bool(kind): count for kind, count in zip(is_window, counts, strict=False)}
    sinks = {bool(kind) for number, kind in enumerate(is_window) if f"blk.{number}.attn_sinks.weight" in tensors}
    sparse = _layers_with(tensors, "ffn_gate_inp")
    return {
        "layer_types": is_window[: len(layers)],
        "mlp_layer_types": [number in sparse for number in layers],
        "num_key_value_heads": kv_heads.get(False, 1),
        "swa_num_key_value_heads": kv_heads.get(True, 1),
        "add_full_attention_sink_bias": False in sinks,
        "add_swa_attention_sink_bias": True in sinks,
        "sliding_window": keys.integer("attention.sliding_window"),
        "swa_rope_theta": keys.values.get("rope.freq_base_swa"),
        "attention_value_scale": keys.number("attention.value_scale", 1.0),
        "n_routed_experts": keys.values.get("expert_count"),
        "n_group": keys.values.get("expert_group_count"),
        "topk_group": keys.values.get("expert_group_used_count"),
        "routed_scaling_factor": keys.values.get("expert_weights_scale"),
        "norm_topk_prob": keys.values.get("expert_weights_norm"),
    }


def _split_fused_attention(config: Config, tensors: Tensors) -> None:
    """Some files have q, k and v as one matrix. In a DeltaNet layer the same name means its own projection."""
    for number in set(_layers_with(tensors, "attn_qkv")) & set(_layers_with(tensors, "attn_output")):
        key_width = config.integer("head_dim")
        value_width, num_queries = (
            config.integer("v_head_dim", key_width),
            config.integer("num_attention_heads") * key_width,
        )
        num_queries *= 2 if config.text("model_type").startswith(("qwen3_next", "qwen3_5")) else 1  # the gates
        for suffix in ("weight", "bias"):
            if (fused := tensors.pop(f"blk.{number}.attn_qkv.{suffix}", None)) is not None:
                num_rows = fused.shape[0] if fused.shape else 0
                num_keys = (num_rows - num_queries) // (key_width + value_width) * key_width
                parts = np.split(np.arange(num_rows), [num_queries, num_queries + num_keys])
                tensors |= {
                    f"blk.{number}.attn_{name}.{suffix}": fused.reorder(rows)
                    for name, rows in zip("qkv", parts, strict=True)
                }


# For each architecture, its model type and a function that restores the tensors and returns further config keys.
_ARCHITECTURES: dict[str, tuple[str, Callable[[Config, Config, Tensors], dict[str, Any]]]] = {
    "llama": ("llama", _llama),
    "granite": ("granite", _llama),
    "granitemoe": ("granitemoe", _llama),
    "qwen2": ("qwen2", _qwen),
    "qwen3": ("qwen3", _qwen),
    "qwen3moe": ("qwen3_moe", _qwen),
    "qwen3vlmoe": ("qwen3_omni_moe", _qwen),
    "qwen3next": ("qwen3_next", _qwen_hybrid),
    "qwen35": ("qwen3_5", _qwen_hybrid),
    "qwen35moe": ("qwen3_5_moe", _qwen_hybrid),
    "mimo2": ("mimo_v2_flash", _mimo),
}


def translate(metadata: Config, tensors: Tensors) -> tuple[Config, WeightStore]:
    source, architecture = metadata.source, metadata.choice("general.architecture", tuple(_ARCHITECTURES))
    model_type, restore = _ARCHITECTURES[architecture]
    keys = Config({key.removeprefix(f"{architecture}."): value for key, value in metadata.values.items()}, source)
    config = Config(_common_config(keys, tensors) | {"model_type": model_type}, source)
    _split_fused_attention(config, tensors)
    config = Config({**config.values, **restore(keys, config, tensors)}, source)
    draft_blocks = range(config.integer("num_hidden_layers"), keys.integer("block_count"))
    names = partial(stored_name, draft_blocks.start)
    return config, WeightStore(source, tensors, names, {MTP_PART: tuple(f"blk.{number}." for number in draft_blocks)})
