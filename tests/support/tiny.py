"""Tiny random models, built and saved by transformers, and ways to compare Braid's results with theirs."""

import json
from typing import NamedTuple

import numpy as np
import tokenizers
import torch
import transformers

from braid import SamplingParams

SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
VOCAB_SIZE = 300  # more than the tokenizer's 259, and no multiple of a vector
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class Tiny(NamedTuple):
    """A config that test_models.py checks against transformers."""

    model_type: str
    settings: dict  # besides the common ones
    gguf: str | None = None  # GGUF's name of the architecture, if such a file can express these settings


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
_SHARED_EXPERT = {**_QWEN_MOE, "shared_expert_intermediate_size": 64}
_SIGMOID_EXPERTS = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
}
_MIMO = {
    **_SIGMOID_EXPERTS,
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "num_key_value_heads": 1,
    "head_dim": 24,
    "v_head_dim": 16,
    "sliding_window": 41,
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
_REAL_DELTA = {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
_STRETCHED = {"rope_theta": 500.0, "factor": 16.0, "original_max_position_embeddings": 64}


def _rope(rope_type, **parameters):
    return {"rope_parameters": {"rope_type": rope_type, **parameters}}


MODELS = {
    "mimo": Tiny("mimo_v2_flash", _MIMO, gguf="mimo2"),
    "mimo-real-heads": Tiny("mimo_v2_flash", _MIMO | {"head_dim": 192, "v_head_dim": 128, "norm_topk_prob": False}),
    "qwen3-next": Tiny("qwen3_next", _DELTA | _SHARED_EXPERT | {"mlp_only_layers": [1]}, gguf="qwen3next"),
    "qwen3-next-real-heads": Tiny("qwen3_next", _DELTA | _SHARED_EXPERT | _REAL_DELTA | {"norm_topk_prob": False}),
    "qwen3.5": Tiny("qwen3_5_text", _DELTA | {"tie_word_embeddings": True, "linear_value_head_dim": 20}, gguf="qwen35"),
    "qwen3.5-moe": Tiny("qwen3_5_moe_text", _DELTA | _SHARED_EXPERT, gguf="qwen35moe"),
    "qwen2-window": Tiny("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "llama": Tiny("llama", {}, gguf="llama"),
    "llama-biased": Tiny(
        "llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}, gguf="llama"
    ),
    "llama-odd": Tiny("llama", {"hidden_size": 54, "intermediate_size": 37, "num_attention_heads": 6, "head_dim": 10}),
    "llama-linear": Tiny("llama", _rope("linear", rope_theta=500.0, factor=4.0), gguf="llama"),
    "llama-dynamic": Tiny("llama", _rope("dynamic", rope_theta=500.0, factor=4.0)),
    "llama-3": Tiny("llama", _rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **_STRETCHED), gguf="llama"),
    "llama-gelu-tanh": Tiny("llama", {"hidden_act": "gelu_pytorch_tanh"}),
    "qwen2": Tiny("qwen2", _rope("yarn", **_STRETCHED), gguf="qwen2"),
    "qwen3": Tiny("qwen3", {"head_dim": 32, "tie_word_embeddings": True}, gguf="qwen3"),
    "qwen3-moe": Tiny(
        "qwen3_moe",
        _QWEN_MOE | {"norm_topk_prob": True, "mlp_only_layers": [0], "num_hidden_layers": 3},
        gguf="qwen3moe",
    ),
    "qwen3-moe-raw": Tiny("qwen3_moe", _QWEN_MOE | {"norm_topk_prob": False, "decoder_sparse_step": 2}),
    "qwen3-moe-gelu": Tiny("qwen3_moe", _QWEN_MOE | {"hidden_act": "gelu"}),
    "mistral": Tiny("mistral", {"sliding_window": None, "head_dim": 32}, gguf="llama"),
    "mistral-window": Tiny("mistral", {"sliding_window": 41}),
    "mixtral": Tiny("mixtral", {"num_local_experts": 5, "num_experts_per_tok": 2}, gguf="llama"),
    "glm-4.5": Tiny(
        "glm4_moe",
        _SIGMOID_EXPERTS | {"num_hidden_layers": 3, "head_dim": 32, "attention_bias": True, "use_qk_norm": True},
        gguf="glm4moe",
    ),
    "granite": Tiny("granite", _GRANITE, gguf="granite"),
    "granite-moe": Tiny(
        "granitemoe",
        _GRANITE | {"num_local_experts": 5, "num_experts_per_tok": 3, "tie_word_embeddings": True},
        gguf="granitemoe",
    ),
}


def settings(name):
    return _COMMON | MODELS[name].settings


def build(name, **overrides):
    config = transformers.AutoConfig.for_model(MODELS[name].model_type, **settings(name) | overrides)
    return randomize(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))


def randomize(model):
    """Fills a float32 model with weights that BF16 holds exactly. Norms and biases are random too, so mistakes show."""
    torch.manual_seed(0)
    for key, weight in model.state_dict().items():
        values = torch.randn(weight.shape)
        if "norm" in key:
            values = weight.mean() + 0.3 * values
        elif "dt_bias" in key:
            values -= 3  # a long memory
        elif "sinks" not in key:
            values *= 0.3 if weight.ndim == 1 or "conv1d" in key else 0.12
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
    """Saves the model in this type, with a tokenizer of bytes and a chat template."""
    state = {key: weight.to(dtype) for key, weight in model.state_dict().items()}
    if getattr(model.config, "tie_word_embeddings", False):
        del state["lm_head.weight"]
    model.save_pretrained(folder, state_dict=state, **options)
    config = json.loads((folder / "config.json").read_text()) | {"dtype": str(dtype).removeprefix("torch.")}
    (folder / "config.json").write_text(json.dumps(config))
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>", "chat_template": TEMPLATE}))
    return folder


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, count).tolist()


def as_prompt(token_ids):
    return {"prompt_token_ids": list(token_ids)}


def logprobs_of(llm, token_ids):
    """Returns Braid's logprobs after each token, [positions, vocabulary], through the public interface."""
    params = SamplingParams(max_tokens=1, prompt_logprobs=-1, logprobs=-1, detokenize=False)
    (result,) = llm.generate(as_prompt(token_ids), params)
    entries = result.prompt_logprobs[1:] + result.outputs[0].logprobs
    return np.array([[entry[token].logprob for token in range(len(entry))] for entry in entries])


def logits_of(model, token_ids):
    """Returns transformers' logits after each token."""
    with torch.no_grad():
        return model(torch.tensor([token_ids])).logits[0].numpy()


def errors(logprobs, logits):
    """Returns |got - expected| / |expected| at each position.

    Logprobs are logits less a constant, so both are centred.
    """
    got = logprobs - logprobs.mean(-1, keepdims=True)
    expected = np.asarray(logits, np.float64)
    expected = expected - expected.mean(-1, keepdims=True)
    return np.linalg.norm(got - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


def metrics(llm):
    return {metric.name.removeprefix("braid:"): metric.value for metric in llm.get_metrics()}
