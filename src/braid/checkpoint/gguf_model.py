"""Undoes llama.cpp's converter: GGUF keys, names and row orders become transformers' again."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from braid.checkpoint.config import Config
from braid.checkpoint.store import WeightStore
from braid.checkpoint.weight import Weight

Tensors = dict[str, Weight]

_MODULES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "mlp.gate": "ffn_gate_inp",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.experts.gate_proj": "ffn_gate_exps.weight",
    "mlp.experts.up_proj": "ffn_up_exps.weight",
    "mlp.experts.down_proj": "ffn_down_exps.weight",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps.weight",
}
_NAME = re.compile(r"(?:model\.layers\.(\d+)\.)?(.*?)(\.weight|\.bias)?")

_KEYS = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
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


def _stored_name(name: str) -> str:
    match = _NAME.fullmatch(name)
    if not match or match[2] not in _MODULES:
        return name
    return (f"blk.{match[1]}." if match[1] else "") + _MODULES[match[2]] + (match[3] or "")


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
        "head_dim": head_dim,
        "rope_parameters": rope,
        "vocab_size": embedding.num_rows if embedding else 1,  # the model reports the missing tensor
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
    }


def _llama(config: Config, tensors: Tensors) -> dict[str, Any]:
    """The converter interleaves the halves of each q and k head, to turn adjacent pairs."""
    head_dim = config.integer("head_dim", high=4096)
    halves = np.concatenate([np.arange(0, head_dim, 2), np.arange(1, head_dim, 2)])
    for name, weight in tensors.items():
        if re.search(r"attn_[qk]\.(weight|bias)$", name) and weight.shape and weight.shape[0] % head_dim == 0:
            tensors[name] = weight.reorder((np.arange(0, weight.shape[0], head_dim)[:, None] + halves).ravel())
    return {}


def _qwen(config: Config, tensors: Tensors) -> dict[str, Any]:
    dense = [int(match[1]) for name in tensors if (match := re.fullmatch(r"blk\.(\d+)\.ffn_up\.weight", name))]
    return {"norm_topk_prob": True, "mlp_only_layers": dense}


# For each architecture, its model type and a function that restores the tensors and returns further config keys.
_ARCHITECTURES: dict[str, tuple[str, Callable[[Config, Tensors], dict[str, Any]]]] = {
    "llama": ("llama", _llama),
    "granite": ("granite", _llama),
    "granitemoe": ("granitemoe", _llama),
    "qwen2": ("qwen2", _qwen),
    "qwen3": ("qwen3", _qwen),
    "qwen3moe": ("qwen3_moe", _qwen),
}


def translate(metadata: Config, tensors: Tensors) -> tuple[Config, WeightStore]:
    architecture = metadata.choice("general.architecture", tuple(_ARCHITECTURES))
    model_type, restore = _ARCHITECTURES[architecture]
    keys = Config(
        {key.removeprefix(f"{architecture}."): value for key, value in metadata.values.items()}, metadata.source
    )
    values = _common_config(keys, tensors) | {"model_type": model_type}
    values |= restore(Config(values, metadata.source), tensors)
    return Config(values, metadata.source), WeightStore(metadata.source, tensors, _stored_name)
