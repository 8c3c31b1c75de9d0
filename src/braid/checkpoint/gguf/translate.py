"""Undoes llama.cpp's converter: GGUF keys, values and row orders become transformers' again."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from braid.checkpoint.config import Config
from braid.checkpoint.gguf.names import stored_name
from braid.checkpoint.store import MTP_PART, WeightStore
from braid.checkpoint.weight import Weight

_MAX_BLOCKS = 4096
_MAX_HEAD_WIDTH = 4096

# transformers' keys, each with GGUF's, which in the file follows the architecture's name.
_USUAL_KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "v_head_dim": "attention.value_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "hidden_act": "hidden_activation",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}
_ROPE_KEYS = {
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
}
SIGMOID_ROUTING_KEYS = {  # for `ExpertsSpec.read_sigmoid_routed`
    "n_routed_experts": "expert_count",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "routed_scaling_factor": "expert_weights_scale",
    "norm_topk_prob": "expert_weights_norm",
}


@dataclass(frozen=True)
class GgufModel:
    """A file while it is translated, as a family's `restore` gets it."""

    keys: Config  # the file's own, without the architecture's name in front
    config: Config  # those that are translated so far
    tensors: dict[str, Weight]  # by their names in the file; `restore` may change them

    def layers_with(self, module: str) -> list[int]:
        """Returns the numbers of the blocks that have a weight with this GGUF name."""
        matches = (re.fullmatch(rf"blk\.(\d+)\.{module}\.weight", name) for name in self.tensors)
        return [int(match[1]) for match in matches if match]


@dataclass(frozen=True, kw_only=True)
class GgufConventions:
    """How llama.cpp's converter writes one family, beyond what it does to all."""

    architecture: str
    # Where families share an architecture, all but one say by the file's keys whether a file is theirs.
    claims: Callable[[Config], bool] | None = None
    keys: Mapping[str, str] = field(default_factory=dict)  # GGUF's key for each of transformers'
    names: Mapping[str, str] = field(default_factory=dict)  # GGUF's name for each module
    interleaves_rope: bool = False  # the converter reorders q and k, so that RoPE turns adjacent pairs
    has_query_gates: bool = False  # a fused q, k and v then has twice the rows for q
    # Undoes whatever else the converter did to the tensors, and returns further keys of the config.
    restore: Callable[[GgufModel], Mapping[str, Any]] = lambda file: {}


def translate(
    metadata: Config, tensors: dict[str, Weight], families: Mapping[str, GgufConventions]
) -> tuple[Config, WeightStore]:
    """Returns a file's config and weights in transformers' terms. `families` has the conventions of each model type."""
    architectures = tuple(dict.fromkeys(conventions.architecture for conventions in families.values()))
    architecture = metadata.choice("general.architecture", architectures)
    source = metadata.source
    model_keys = [key for key in metadata.values if not key.startswith("tokenizer.")]  # the vocabulary stays packed
    keys = Config({key.removeprefix(f"{architecture}."): metadata.values[key] for key in model_keys}, source)
    model_type = _choose_model_type(architecture, keys, families)
    conventions = families[model_type]

    values = {ours: keys.values.get(theirs) for ours, theirs in {**_USUAL_KEYS, **conventions.keys}.items()}
    values |= _implied_keys(keys, tensors)
    values["model_type"] = model_type
    file = GgufModel(keys, Config(values, source), tensors)
    _split_fused_attention(file, conventions.has_query_gates)
    if conventions.interleaves_rope:
        _undo_rope_interleaving(file)
    config = Config({**values, **conventions.restore(file)}, source)

    num_layers = config.integer("num_hidden_layers")
    mtp_prefixes = tuple(f"blk.{number}." for number in range(num_layers, keys.integer("block_count")))
    names = partial(stored_name, own_names=conventions.names, num_layers=num_layers, stored=tensors)
    return config, WeightStore(source, tensors, names, {MTP_PART: mtp_prefixes}, is_gguf=True)


def _choose_model_type(architecture: str, keys: Config, families: Mapping[str, GgufConventions]) -> str:
    candidates = {name: family for name, family in families.items() if family.architecture == architecture}
    for model_type, conventions in candidates.items():
        if conventions.claims and conventions.claims(keys):
            return model_type
    return next(model_type for model_type, conventions in candidates.items() if conventions.claims is None)


def _implied_keys(keys: Config, tensors: dict[str, Weight]) -> dict[str, Any]:
    """Returns the keys that are no copy of one of GGUF's, but follow from several or from the tensors."""
    default_head_width = keys.integer("embedding_length") // keys.integer("attention.head_count")
    head_width = keys.integer("attention.key_length", default_head_width)
    num_blocks = keys.integer("block_count", high=_MAX_BLOCKS)
    embedding = tensors.get("token_embd.weight")
    return {
        "num_hidden_layers": num_blocks - keys.integer("nextn_predict_layers", 0, low=0),
        "head_dim": head_width,
        "rope_parameters": _rope_parameters(keys, tensors, head_width),
        "vocab_size": embedding.num_rows if embedding else 1,  # the model reports the missing tensor
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_q.bias" in tensors or "blk.0.attn_qkv.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
    }


def _rope_parameters(keys: Config, tensors: dict[str, Weight], head_width: int) -> dict[str, Any]:
    rope = {ours: keys.values.get(theirs) for ours, theirs in _ROPE_KEYS.items()}
    rope["rope_type"] = keys.text("rope.scaling.type", "none").replace("none", "default")
    if "rope_freqs.weight" in tensors:
        rope["rope_type"] = "divisors"
        rope["divisors"] = tensors.pop("rope_freqs.weight").to_floats().ravel().tolist()
    # The half keeps the rotary width whole when the factor is multiplied by the head's width and truncated.
    rope["partial_rotary_factor"] = (keys.integer("rope.dimension_count", head_width) + 0.5) / head_width
    return rope


def _undo_rope_interleaving(file: GgufModel) -> None:
    """Puts the rows of each q and k head back in halves: all first members of RoPE's pairs, then all second ones."""
    head_width = file.config.integer("head_dim", high=_MAX_HEAD_WIDTH)
    order_in_head = np.concatenate([np.arange(0, head_width, 2), np.arange(1, head_width, 2)])
    for name, weight in file.tensors.items():
        is_whole_heads = bool(weight.shape) and weight.shape[0] % head_width == 0
        if re.search(r"attn_[qk]\.(weight|bias)$", name) and is_whole_heads:
            head_starts = np.arange(0, weight.shape[0], head_width)
            file.tensors[name] = weight.reorder((head_starts[:, None] + order_in_head).ravel())


def _split_fused_attention(file: GgufModel, has_query_gates: bool) -> None:
    """Parts q, k and v where a file has them as one matrix. A recurrent layer has that name for a matrix of its own."""
    for number in set(file.layers_with("attn_qkv")) & set(file.layers_with("attn_output")):
        key_width = file.config.integer("head_dim")
        value_width = file.config.integer("v_head_dim", key_width)
        num_query_rows = file.config.integer("num_attention_heads") * key_width
        if has_query_gates:
            num_query_rows *= 2
        for suffix in ("weight", "bias"):
            fused = file.tensors.pop(f"blk.{number}.attn_qkv.{suffix}", None)
            if fused is None:
                continue
            num_rows = fused.shape[0] if fused.shape else 0
            num_kv_heads = (num_rows - num_query_rows) // (key_width + value_width)
            parts = np.split(np.arange(num_rows), [num_query_rows, num_query_rows + num_kv_heads * key_width])
            for letter, rows in zip("qkv", parts, strict=True):
                file.tensors[f"blk.{number}.attn_{letter}.{suffix}"] = fused.reorder(rows)
