"""GGUF's names for the tensors that models ask for."""

import re
from collections.abc import Container, Mapping

# By module. Those that most families have are here; a family's file has the others, and may replace these.
_USUAL_NAMES = {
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
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mlp.experts.gate_proj": "ffn_gate_exps.weight",
    "mlp.experts.up_proj": "ffn_up_exps.weight",
    "mlp.experts.down_proj": "ffn_down_exps.weight",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps.weight",
}
_MTP_PREFIX = re.compile(r"^(?:model\.)?mtp\.(?:layers\.(?P<layer>\d+)\.)?")
_NAME = re.compile(r"(?:model\.layers\.(?P<layer>\d+)\.)?(?P<module>.*?)(?P<suffix>\.weight|\.bias)?")
_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+")


def stored_name(name: str, *, own_names: Mapping[str, str], num_layers: int, stored: Container[str]) -> str:
    """Returns the name in the file of what a model calls `name`.

    A family's own name for a module comes first, unless the file has only the usual one. In those names, `{}` stands
    for an expert's number. MTP layers are numbered on from the model's.
    """
    name = _MTP_PREFIX.sub(lambda match: f"model.layers.{num_layers + int(match['layer'] or 0)}.", name)
    match = _NAME.fullmatch(name)
    if not match:
        return name
    block = f"blk.{match['layer']}." if match["layer"] else ""
    module = _EXPERT_NUMBER.sub("{}", match["module"])
    expert_numbers = _EXPERT_NUMBER.findall(match["module"])
    candidates = [
        block + names[module].format(*expert_numbers) + (match["suffix"] or "")
        for names in (own_names, _USUAL_NAMES)
        if module in names
    ]
    if not candidates:
        return name
    return next((candidate for candidate in candidates if candidate in stored), candidates[0])
