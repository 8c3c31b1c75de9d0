"""Finding checkpoints, and refusing broken ones by name."""

import json
import shutil

import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

from braid import LLM, BraidError, SamplingParams


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "model")


def answer(path, **options):
    return LLM(path, **options).generate("Hello", SamplingParams(temperature=0, logprobs=2))[0].outputs


def refused(path, cause):
    with pytest.raises(BraidError, match=cause) as caught:
        LLM(path)
    assert "\n" not in str(caught.value)


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def test_a_file_stands_for_its_folder_and_strays_are_ignored(folder, copy):
    (copy / "consolidated.safetensors").write_bytes(b"not read")
    (copy / "config.json").write_bytes(b"\xef\xbb\xbf" + (copy / "config.json").read_bytes().replace(b"\n", b"\r\n"))
    assert answer(copy / "model.safetensors") == answer(copy) == answer(folder)


def test_e18_split_gguf_through_links(folder, tmp_path):
    for name in ("blobs", "links"):
        (tmp_path / name).mkdir()
    tiny.to_gguf(folder, tmp_path / "blobs/m.gguf", split_max_tensors=12, small_first_shard=True)
    for number, part in enumerate(sorted((tmp_path / "blobs").iterdir())):
        (tmp_path / "links" / part.name).symlink_to(part.rename(part.with_name(f"hash{number}")))
    first, second, third = sorted((tmp_path / "links").iterdir())
    assert answer(first) == answer(second) == answer(first.parent) == answer(tiny.to_gguf(folder, tmp_path / "a.gguf"))
    refused(tmp_path / "blobs/hash1", "is part 2 of 3")
    third.unlink()
    refused(first, f"{third.name} is missing")


def test_without_a_tokenizer(folder, copy):
    (copy / "tokenizer.json").unlink()
    assert answer(copy, tokenizer=folder) == answer(folder)
    assert len(LLM(copy).generate(tiny.as_prompt([1]), SamplingParams(ignore_eos=True))[0].outputs[0].token_ids) == 16
    with pytest.raises(BraidError, match="no tokenizer"):
        answer(copy)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mamba"}, "'mamba' is not supported; the choices are llama"),
        ({"num_hidden_layers": 3}, r"model\.layers\.2\.self_attn\.q_proj\.weight is missing"),
        ({"num_hidden_layers": 1}, r"unexpected tensor model\.layers\.1\."),
        ({"intermediate_size": 64}, r"gate_proj.weight has the shape \[96, 64\], but the config implies \[64, 64\]"),
        ({"hidden_size": "wide"}, "hidden_size must be an integer"),
        ({"vocab_size": None}, "has no vocab_size"),
        ({"hidden_act": "relu"}, "relu"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
    ],
)
def test_configs_that_do_not_fit(copy, changes, cause):
    edit_config(copy, **changes)
    refused(copy, cause)


def test_broken_folders(copy, tmp_path):
    refused(tmp_path / "nowhere", "no such file")
    weights = copy / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-5])
    refused(copy, "model.safetensors is truncated")
    weights.rename(copy / "pytorch_model.bin")
    refused(copy, "pickled")
    (copy / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "model-2.safetensors"}}))
    refused(copy, "model-2.safetensors is missing")
    (copy / "config.json").write_text("{")
    refused(copy, "not valid JSON")


def test_weights_that_are_not_numbers_give_an_error_not_text(copy):
    tensors = load_file(copy / "model.safetensors")
    tensors["model.norm.weight"][3] = torch.nan
    save_file(tensors, copy / "model.safetensors")
    with pytest.raises(BraidError, match="not finite"):
        answer(copy)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda writer, tensors: tensors.pop("blk.1.ffn_up.weight"), "blk.1.ffn_up.weight is missing"),
        (lambda writer, tensors: tensors.update(extra=np.ones(4, np.float32)), "unexpected tensor extra"),
        (lambda writer, tensors: writer.add_string("general.architecture", "bert"), "'bert' is not supported"),
        (lambda writer, tensors: writer.add_tokenizer_pre("mystery"), "'mystery' is not supported"),
        (
            lambda writer, tensors: writer.add_tensor(
                "output_norm.weight", tensors.pop("output_norm.weight").astype(np.int16)
            ),
            "output_norm.weight has the type I16",
        ),
    ],
)
def test_gguf_contents_that_do_not_fit(folder, tmp_path, edit, cause):
    refused(tiny.to_gguf(folder, tmp_path / "a.gguf", edit=edit), cause)


def test_gguf_cut_short_or_foreign(folder, tmp_path):
    path = tiny.to_gguf(folder, tmp_path / "a.gguf")
    whole = path.read_bytes()
    for size in (4, 10, 100, 3000, 6000, len(whole) // 2, len(whole) - 40):
        path.write_bytes(whole[:size])
        refused(path, "truncated")
    for content in (b"", b"PK\x03\x04" + whole):
        path.write_bytes(content)
        refused(path, "not a GGUF file")


def test_damaged_gguf_headers_load_or_are_refused(folder, tmp_path):
    path, rng = tiny.to_gguf(folder, tmp_path / "a.gguf"), np.random.default_rng(0)
    whole, num_refused = path.read_bytes(), 0
    header_end = whole.rindex(b".weight") + 40
    for offset in np.concatenate([rng.integers(0, 700, 150), rng.integers(header_end - 1500, header_end, 150)]):
        path.write_bytes(whole[:offset] + rng.bytes(1) + whole[offset + 1 :])
        try:
            LLM(path, num_threads=1).close()
        except BraidError:
            num_refused += 1
    assert num_refused > 150
