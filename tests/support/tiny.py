"""Tiny random models, written by transformers and the gguf package."""

import json

import gguf
import numpy as np
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

from braid import SamplingParams

SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
VOCAB_SIZE = 300  # more than the tokenizer's 259, and no multiple of a vector
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": None,
    "eos_token_id": 258,
}
_GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.1, "logits_scaling": 2.0}
_QWEN_MOE = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "head_dim": 32}
_ORIGINAL = {"rope_theta": 500.0, "factor": 16.0, "original_max_position_embeddings": 64}
_MIMO = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "num_key_value_heads": 1,
    "head_dim": 24,
    "v_head_dim": 16,
    "sliding_window": 41,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
}
_DELTA = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 16,
}
_SHARED = {**_QWEN_MOE, "shared_expert_intermediate_size": 64}
_REAL_DELTA = {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}

MODELS = {
    "mimo": ("mimo_v2_flash", _MIMO),
    "mimo-real-heads": ("mimo_v2_flash", _MIMO | {"head_dim": 192, "v_head_dim": 128, "norm_topk_prob": False}),
    "qwen3-next": ("qwen3_next", _DELTA | _SHARED | {"mlp_only_layers": [1]}),
    "qwen3-next-real-heads": ("qwen3_next", _DELTA | _SHARED | _REAL_DELTA | {"norm_topk_prob": False}),
    "qwen3.5": ("qwen3_5_text", _DELTA | {"tie_word_embeddings": True, "linear_value_head_dim": 20}),
    "qwen3.5-moe": ("qwen3_5_moe_text", _DELTA | _SHARED),
    "qwen2-window": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "llama": ("llama", {}),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama-odd": ("llama", {"hidden_size": 54, "intermediate_size": 37, "num_attention_heads": 6, "head_dim": 10}),
    "llama-linear": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}}),
    "llama-dynamic": ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 500.0, "factor": 4.0}}),
    "llama-3": (
        "llama",
        {"rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_ORIGINAL}},
    ),
    "qwen2": ("qwen2", {"rope_parameters": {"rope_type": "yarn", **_ORIGINAL}}),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "qwen3-moe": ("qwen3_moe", {**_QWEN_MOE, "norm_topk_prob": True, "mlp_only_layers": [0], "num_hidden_layers": 3}),
    "qwen3-moe-raw": ("qwen3_moe", {**_QWEN_MOE, "norm_topk_prob": False, "decoder_sparse_step": 2}),
    "qwen3-moe-gelu": ("qwen3_moe", _QWEN_MOE | {"hidden_act": "gelu"}),
    "llama-gelu-tanh": ("llama", {"hidden_act": "gelu_pytorch_tanh"}),
    "granite": ("granite", _GRANITE),
    "granite-moe": (
        "granitemoe",
        {**_GRANITE, "num_local_experts": 5, "num_experts_per_tok": 3, "tie_word_embeddings": True},
    ),
}


def settings(name):
    return _COMMON | MODELS[name][1]


def build(name, **overrides):
    config = transformers.AutoConfig.for_model(MODELS[name][0], **settings(name) | overrides)
    return randomize(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))


def randomize(model):
    """In float32, with weights that BF16 holds exactly. Norms and biases are random too, so that mistakes show."""
    torch.manual_seed(0)
    for key, weight in model.state_dict().items():
        values = torch.randn(weight.shape)
        if "norm" in key:
            values = weight.mean() + 0.3 * values
        elif "dt_bias" in key:
            values -= 3  # a long memory
        else:
            values *= 1.0 if "sinks" in key else 0.3 if weight.ndim == 1 or "conv1d" in key else 0.12
        weight.copy_(values.bfloat16())
    return model.eval()


def byte_tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({byte: id for id, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIALS)
    return tokenizer


def save(model, folder, dtype=torch.bfloat16, **options):
    state = {key: weight.to(dtype) for key, weight in model.state_dict().items()}
    if getattr(model.config, "tie_word_embeddings", False):
        del state["lm_head.weight"]
    model.save_pretrained(folder, state_dict=state, **options)
    config = json.loads((folder / "config.json").read_text()) | {"dtype": str(dtype).removeprefix("torch.")}
    (folder / "config.json").write_text(json.dumps(config))
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>", "chat_template": TEMPLATE}))
    return folder


def _gguf_tensors(folder, config, architecture):
    known = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(known[architecture], 8)
    names.mapping |= gguf.get_tensor_name_map(known["llama"], 8).mapping  # for dense layers among sparse ones
    tensors, stacks = {}, {}
    for key, weight in load_file(folder / "model.safetensors").items():
        weight = weight.float().numpy()
        layer, _, rest = key.partition(".mlp.experts.")
        if rest:
            expert, _, part = rest.partition(".")
            stacks.setdefault(f"{layer}.mlp.experts.{part}", {})[int(expert)] = weight
        elif "input_linear" in key:
            gate, up = np.split(weight, 2, axis=1)
            tensors[f"blk.{key.split('.')[2]}.ffn_gate_exps.weight"] = gate
            tensors[f"blk.{key.split('.')[2]}.ffn_up_exps.weight"] = up
        else:
            if not architecture.startswith("qwen") and ("q_proj" in key or "k_proj" in key):
                heads = config["num_attention_heads" if "q_proj" in key else "num_key_value_heads"]
                weight = weight.reshape(heads, 2, -1, *weight.shape[1:]).swapaxes(1, 2).reshape(weight.shape)
            tensors[names.get_name(key, (".weight", ".bias"))] = weight
    for key, experts in stacks.items():
        tensors[names.get_name(key, (".weight",))] = np.stack([experts[number] for number in sorted(experts)])
    return tensors


def to_gguf(folder, path, kind="F32", edit=lambda writer, tensors: None, **writer_options):
    """Does to a saved model what llama.cpp's converter and quantizer do."""
    config = json.loads((folder / "config.json").read_text())
    architecture = config["model_type"].replace("_", "")
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    rope = config["rope_parameters"]
    for add, value in [
        (writer.add_block_count, config["num_hidden_layers"]),
        (writer.add_context_length, config["max_position_embeddings"]),
        (writer.add_embedding_length, config["hidden_size"]),
        (writer.add_feed_forward_length, config["intermediate_size"]),
        (writer.add_head_count, config["num_attention_heads"]),
        (writer.add_head_count_kv, config["num_key_value_heads"]),
        (writer.add_key_length, config.get("head_dim")),
        (writer.add_layer_norm_rms_eps, config["rms_norm_eps"]),
        (writer.add_rope_freq_base, rope["rope_theta"]),
        (writer.add_expert_count, config.get("num_local_experts", config.get("num_experts"))),
        (writer.add_expert_used_count, config.get("num_experts_per_tok")),
        (writer.add_expert_feed_forward_length, config.get("moe_intermediate_size")),
        (writer.add_attention_scale, config.get("attention_multiplier")),
        (writer.add_embedding_scale, config.get("embedding_multiplier")),
        (writer.add_residual_scale, config.get("residual_multiplier")),
        (writer.add_logit_scale, config.get("logits_scaling")),
    ]:
        if value is not None:
            add(value)
    tensors = _gguf_tensors(folder, config, architecture)
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(rope.get("original_max_position_embeddings", 1024))
    elif rope["rope_type"] == "llama3":
        scaled, _ = transformers.ROPE_INIT_FUNCTIONS["llama3"](transformers.AutoConfig.from_pretrained(folder))
        plain = rope["rope_theta"] ** -(np.arange(len(scaled)) / len(scaled))
        tensors["rope_freqs.weight"] = (plain / scaled.numpy()).astype(np.float32)

    vocabulary = byte_tokenizer()
    tokens = [vocabulary.id_to_token(id) or f"[PAD{id}]" for id in range(config["vocab_size"])]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([1] * 256 + [3] * len(SPECIALS) + [5] * (len(tokens) - 256 - len(SPECIALS)))
    writer.add_eos_token_id(258)
    writer.add_chat_template(TEMPLATE)
    edit(writer, tensors)
    for name, weight in tensors.items():
        stored = gguf.GGMLQuantizationType[kind if weight.ndim > 1 and "gate_inp" not in name else "F32"]
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(weight), stored), raw_dtype=stored)
    finish_gguf(writer)
    return path


def finish_gguf(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, count).tolist()


def as_prompt(token_ids):
    return {"prompt_token_ids": list(token_ids)}


def logprobs_of(llm, token_ids):
    """[positions, vocabulary], through the public interface."""
    (result,) = llm.generate(
        as_prompt(token_ids), SamplingParams(max_tokens=1, prompt_logprobs=-1, logprobs=-1, detokenize=False)
    )
    entries = result.prompt_logprobs[1:] + result.outputs[0].logprobs
    return np.array([[entry[token].logprob for token in range(len(entry))] for entry in entries])


def logits_of(model, token_ids):
    with torch.no_grad():
        return model(torch.tensor([token_ids])).logits[0].numpy()


def errors(logprobs, logits):
    """|got - expected| / |expected| at each position. Logprobs are logits less a constant, so both are centred."""
    got, expected = (each - each.mean(-1, keepdims=True) for each in (logprobs, np.asarray(logits, np.float64)))
    return np.linalg.norm(got - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


def metrics(llm):
    return {metric.name.removeprefix("braid:"): metric.value for metric in llm.get_metrics()}
