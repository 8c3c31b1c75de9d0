"""Every family against transformers."""

import json
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import transformers
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from braid import LLM

TOKENS = tiny.random_tokens(90)


def errors(path, model, **options):
    with LLM(path, max_num_batched_tokens=37, **options) as llm:
        return tiny.errors(tiny.logprobs_of(llm, TOKENS), tiny.logits_of(model, TOKENS))


@pytest.mark.parametrize("name", tiny.MODELS)
def test_reference_matches_transformers(saved, name):
    model, folder = saved(name)
    assert errors(folder, model, backend="reference").max() < 1e-4


@pytest.mark.parametrize("name", tiny.MODELS)
def test_native_matches_transformers(saved, name, isa):
    model, folder = saved(name)
    assert np.median(errors(folder, model)) < 0.003  # only the cache rounds


@pytest.mark.parametrize(
    "name", ["llama-biased", "llama-linear", "llama-3", "qwen2", "qwen3", "qwen3-moe", "granite", "granite-moe"]
)
def test_gguf_matches_transformers(saved, name, tmp_path):
    model, folder = saved(name)
    assert errors(tiny.to_gguf(folder, tmp_path / "a.gguf", "BF16"), model, backend="reference").max() < 1e-4


@pytest.mark.parametrize("kind", ["F16", "Q4_0", "Q5_0", "Q8_0"])
def test_quantized_gguf_agrees_on_both_backends(saved, kind, tmp_path):
    path = tiny.to_gguf(saved("granite-moe")[1], tmp_path / "a.gguf", kind)
    native, reference = (tiny.logprobs_of(LLM(path, backend=name), TOKENS) for name in ("native", "reference"))
    assert np.median(tiny.errors(native, reference)) < 0.02


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_shards_and_other_float_types(saved, dtype, tmp_path):
    model, _ = saved("qwen3-moe")
    folder = tiny.save(model, tmp_path, dtype, max_shard_size="100KB")
    assert len(list(folder.glob("model-*.safetensors"))) > 2
    assert errors(folder, model, backend="reference").max() < 1e-4
    assert np.median(errors(folder, model)) < 0.003


def test_older_spelling_of_rope_scaling(saved, tmp_path):
    model, _ = saved("qwen2")
    config = json.loads((tiny.save(model, tmp_path) / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": {"type": rope.pop("rope_type"), **rope}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert errors(tmp_path, model, backend="reference").max() < 1e-4


_SHARED = sorted(
    path.parent.name for path in Path(__file__).parents[2].glob("shared/checkpoints/*/expected.safetensors")
)


@pytest.mark.parametrize("name", _SHARED or ["any"])
def test_shared_checkpoint(shared, name):
    folder = shared / "checkpoints" / name
    expected = load_file(folder / "expected.safetensors")
    reference, native = (
        tiny.errors(tiny.logprobs_of(LLM(folder, backend=name), expected["input_ids"]), expected["logits"])
        for name in ("reference", "native")
    )
    assert reference.max() < 1e-4
    assert np.median(native) < (0.015 if name.endswith(("bf16", "trained")) else 0.05)


def test_mimo_in_the_publishers_keys(saved, tmp_path):
    model, _ = saved("mimo")
    config = json.loads((tiny.save(model, tmp_path) / "config.json").read_text())
    for key in ("layer_types", "mlp_layer_types", "rope_parameters", "rms_norm_eps"):
        del config[key]
    config |= {"hybrid_layer_pattern": [1, 0, 1], "moe_layer_freq": [0, 1, 1], "layernorm_epsilon": 1e-5}
    config |= {"rope_theta": 5e6, "swa_rope_theta": 1e4, "partial_rotary_factor": 0.334, "swa_num_key_value_heads": 2}
    (tmp_path / "config.json").write_text(json.dumps(config | {"sliding_window": 40, "sliding_window_size": 40}))
    assert errors(tmp_path, model, backend="reference").max() < 1e-4
    narrower = tiny.build("mimo", sliding_window=40)
    assert errors(tmp_path, narrower, backend="reference").max() > 1e-2
    assert errors(tmp_path, narrower, backend="reference", hf_overrides={"sliding_window": 40}).max() < 1e-4


_VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 64,
    "patch_size": 2,
}


@pytest.mark.parametrize("per_expert", [True, False])
def test_qwen35_moe_in_its_container(tmp_path, caplog, per_expert):
    config = transformers.Qwen3_5MoeConfig(text_config=tiny.settings("qwen3.5-moe"), vision_config=_VISION)
    model = tiny.randomize(transformers.Qwen3_5MoeForConditionalGeneration(config))
    tiny.save(model, tmp_path, save_original_format=per_expert)
    names = safe_open(tmp_path / "model.safetensors", "numpy").keys()
    assert ("model.language_model.layers.0.mlp.experts.gate_up_proj" in names) != per_expert
    assert errors(tmp_path, model, backend="reference").max() < 1e-4
    assert "left out: the vision encoder (model.visual.*)" in caplog.text


def test_the_thinker_of_qwen3_omni(tmp_path, caplog):
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [6, 5, 5]}
    config = transformers.Qwen3OmniMoeConfig(
        thinker_config={
            "text_config": tiny.settings("qwen3-moe") | {"rope_parameters": rope},
            "vision_config": _VISION | {"deepstack_visual_indexes": []},
            "audio_config": {
                "encoder_layers": 1,
                "d_model": 20,
                "encoder_ffn_dim": 8,
                "downsample_hidden_size": 4,
                "output_dim": 64,
            },
        },
        enable_audio_output=False,
    )
    model = tiny.randomize(transformers.Qwen3OmniMoeForConditionalGeneration(config))
    tiny.save(model, tmp_path)
    save_file({"talker.model.layers.0.mlp.gate.weight": np.ones(3, np.float32)}, tmp_path / "model-talker.safetensors")
    assert errors(tmp_path, model.thinker, backend="reference").max() < 1e-4
    assert np.median(errors(tmp_path, model.thinker)) < 0.003
    assert all(part in caplog.text for part in ("thinker.visual.*", "thinker.audio_tower.*", "talker.*"))


def test_gguf_with_fused_attention(saved, tmp_path):
    def fuse(writer, tensors):
        for name in (f"blk.{number}.attn_{{}}.{suffix}" for number in range(2) for suffix in ("weight", "bias")):
            tensors[name.format("qkv")] = np.concatenate([tensors.pop(name.format(part)) for part in "qkv"])

    model, folder = saved("qwen2")
    assert errors(tiny.to_gguf(folder, tmp_path / "a.gguf", edit=fuse), model, backend="reference").max() < 1e-4
