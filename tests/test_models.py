"""Every family against transformers."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny
import torch
from safetensors.numpy import load_file

from braid import LLM
from braid.backends.reference import ReferenceBackend
from braid.batch import Batch
from braid.checkpoint import open_checkpoint
from braid.models import build_model
from braid.parallel import RankLayout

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


@pytest.mark.parametrize("name", ["llama-biased", "qwen3-moe"])
def test_two_ranks_sum_to_one_model(saved, name):
    model, folder = saved(name)
    barrier, terms = threading.Barrier(2, timeout=30), {}

    def run(rank):
        def all_reduce(x):
            terms[rank] = x
            barrier.wait()
            total = terms[0] + terms[1]
            barrier.wait()
            return total

        decoder, backend = build_model(open_checkpoint(folder), RankLayout(rank, 2)), ReferenceBackend("cpu", 1)
        backend.ops.all_reduce = all_reduce
        backend.allocate(decoder.states, 1)
        rows = list(range(20))
        return decoder(backend.ops, Batch.of(TOKENS[:20], rows, [0, 20], [0], [0, 1], rows)).numpy()

    with ThreadPoolExecutor(2) as pool:
        for logits in pool.map(run, range(2)):
            assert tiny.errors(logits, tiny.logits_of(model, TOKENS[:20])).max() < 1e-4


def test_shared_checkpoint(shared):
    folder = shared / "checkpoints/llama-bf16"
    expected = load_file(folder / "expected.safetensors")
    reference, native = (
        tiny.errors(tiny.logprobs_of(LLM(folder, backend=name), expected["input_ids"]), expected["logits"])
        for name in ("reference", "native")
    )
    assert reference.max() < 1e-4
    assert np.median(native) < 0.015
