"""Whole models on the triton backend: interpreted, or on a GPU under `make gpu-check`."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny
from internals import engine_of
from safetensors.numpy import load_file

from braid import LLM, BraidError, SamplingParams, backends

pytest.importorskip("triton")

TOKENS = tiny.random_tokens(40)
OPTIONS = {"backend": "triton", "kv_cache_memory_bytes": 2**26}


@pytest.mark.parametrize("architecture", [80, 90])
def test_every_kernel_compiles_ahead_of_time(architecture, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, Path(__file__).parent / "support/ahead_of_time.py", str(architecture)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    sources = Path(backends.__file__).parent.glob("triton/kernels/*.py")
    kernels = {
        name for path in sources for name in re.findall(r"@jit\ndef ([a-z]\w+)\([^)]*\) -> None", path.read_text())
    }
    assert kernels <= json.loads(result.stdout)["shared"].keys() and "attend" in json.loads(result.stdout)["shared"]


@pytest.mark.parametrize(
    ("name", "options"),
    [("mimo", {"quantization": "q8_0"}), ("qwen3-next", {"quantization": "q8_0"}), ("qwen3.5-moe", {"cpu_moe": True})],
)
def test_logits_are_those_of_the_reference_backend(saved, name, options):
    folder = saved(name)[1]
    expected = tiny.logprobs_of(LLM(folder, backend="reference", **options), TOKENS)
    with LLM(folder, **OPTIONS, **options) as llm:
        assert np.median(tiny.errors(tiny.logprobs_of(llm, TOKENS), expected)) < 0.05
        assert bool(engine_of(llm).executor.backend.ops.stacks) != ("cpu_moe" in options)


@pytest.mark.parametrize(
    "name",
    ["mimo-ar-gptq-int4", "mimo-fp8-block", "qwen3next-ar-mixed", "qwen3next-gguf-q4km-split", "llama-gguf-alltypes"],
)
def test_shared_checkpoint(shared, name, caplog):
    expected = load_file(shared / "checkpoints" / name / "expected.safetensors")
    got = tiny.logprobs_of(LLM(shared / "checkpoints" / name, **OPTIONS), expected["input_ids"])
    assert np.median(tiny.errors(got, expected["logits"])) < 0.05
    assert ("IQ2_XS has no tuned GPU kernel" in caplog.text) == name.endswith("alltypes")


@pytest.mark.parametrize("name", ["qwen3next-mtp-trained", "mimo-mtp-trained"])
def test_trained_models_speculate(shared, name):
    cases = json.loads((shared / "checkpoints" / name / "expected.json").read_text())["cases"][:3]
    count = 40 if os.environ.get("BRAID_TEST_GPU") else 10
    with LLM(shared / "checkpoints" / name, **OPTIONS, speculative_config={"num_speculative_tokens": 3}) as llm:
        prompts = [tiny.as_prompt(case["prompt_token_ids"]) for case in cases]
        results = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=count))
        assert [each.outputs[0].token_ids for each in results] == [case["token_ids"][:count] for case in cases]
        counts = tiny.metrics(llm)
        assert (
            counts["spec_decode_num_drafts"]
            < counts["spec_decode_num_accepted_tokens"]
            < counts["spec_decode_num_draft_tokens"]
        )


def test_a_head_and_a_checkpoint_serve_a_second_request(headed):
    folder, config = headed("qwen3-next")
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=0, logit_bias={7: 100})
    with LLM(folder, **OPTIONS, speculative_config=config | {"num_speculative_tokens": 2}) as llm:
        first, second = (llm.generate(tiny.as_prompt(TOKENS), params)[0] for _ in range(2))
    (expected,) = LLM(folder, backend="reference").generate(tiny.as_prompt(TOKENS), params)
    assert second.num_cached_tokens == 32
    for result in (first, second):
        assert result.outputs[0].cumulative_logprob == pytest.approx(expected.outputs[0].cumulative_logprob, rel=0.01)


def test_a_gpu_is_used_only_when_asked_for(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(backends, "_can_run_triton", lambda: True)
    assert backends.choose_backend("auto", "auto") == ("native", "auto")
    assert backends.choose_backend("auto", "cpu") == ("native", "cpu")
    assert backends.choose_backend("auto", "cuda:1") == ("triton", "cuda:1")
    assert backends.choose_backend("triton", "auto") == ("triton", "cuda")
    assert backends.choose_backend("auto", "auto", cpu_moe=True) == ("triton", "cuda")
    monkeypatch.setattr(backends, "_can_run_triton", lambda: False)
    assert backends.choose_backend("auto", "auto", cpu_moe=True) == ("native", "auto")


@pytest.mark.parametrize(
    ("has_gpu", "options", "num_lines"),
    [(True, {}, 1), (True, {"device": "cpu"}, 0), (True, {"backend": "native"}, 0), (False, {}, 0)],
)
def test_one_line_says_that_a_gpu_was_passed_over(folder, monkeypatch, caplog, has_gpu, options, num_lines):
    monkeypatch.setattr(backends, "_has_gpu", lambda: has_gpu)
    with caplog.at_level("INFO", "braid"):
        LLM(folder, **options).close()
    assert " on native (" in caplog.text
    assert caplog.text.count("a GPU was seen") == num_lines


def test_a_missing_device_is_named(folder):
    with pytest.raises(BraidError, match="the device cuda:99 is not usable"):
        LLM(folder, device="cuda:99")
