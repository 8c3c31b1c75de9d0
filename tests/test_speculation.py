"""Drafts are what their heads should give, and never change the output."""

import json
import shutil

import gguf
import numpy as np
import pytest
import tiny
from heads import Eagle, draft_logprobs, watch_drafts, with_mtp
from hypothesis import given, settings
from hypothesis import strategies as st
from internals import engine_of
from packers import edit, gptq, quantize
from safetensors.numpy import load_file

from braid import LLM, BraidError, SamplingParams
from braid.cli import main
from braid.engine.drafting.length import AdaptiveLength

OFF = {"num_speculative_tokens": 0}
TRAINED = ["qwen3next-mtp-trained", "mimo-mtp-trained", "qwen3next-gguf-mtp-trained"]


def drafting(count, **others):
    return {"speculative_config": {"num_speculative_tokens": count, **others}}


def script(llm, replies, is_right):
    """Once the drafter has run, replaces its drafts with the known replies' tokens where is_right(position)."""
    drafter = engine_of(llm).drafter

    def propose(chunks):
        type(drafter).propose(drafter, chunks)
        for chunk in chunks:
            tokens = replies[tuple(chunk.sequence.token_ids[: chunk.sequence.num_prompt_tokens])]
            positions = range(chunk.stop, min(chunk.stop + chunk.max_drafts, len(tokens)))
            chunk.drafts = [(tokens[position] + (not is_right(position))) % 256 for position in positions]

    drafter.propose = propose


def replies_of(results):
    return {tuple(each.prompt_token_ids): each.prompt_token_ids + each.outputs[0].token_ids for each in results}


def outputs(results):
    return [each.outputs for each in results]


@pytest.mark.parametrize("backend", ["reference", "native"])
@pytest.mark.parametrize("name", TRAINED)
def test_trained_heads_give_their_logits(shared, name, backend):
    expected = load_file(shared / "checkpoints" / name / "expected.safetensors")
    count = sum(key.startswith("draft_logits") for key in expected)
    llm = LLM(shared / "checkpoints" / name, backend=backend, **drafting(count))
    for number, got in enumerate(draft_logprobs(llm, expected["input_ids"].tolist(), count)):
        errors = tiny.errors(got, expected[f"draft_logits.{number}"])
        assert errors.max() < 1e-4 if backend == "reference" else np.median(errors) < 0.003


@pytest.mark.parametrize("name", TRAINED)
def test_trained_heads_are_accepted_as_expected(shared, name):
    expected = json.loads((shared / "checkpoints" / name / "expected.json").read_text())
    llm, greedy = LLM(shared / "checkpoints" / name, **drafting(3)), SamplingParams(temperature=0, max_tokens=40)
    for case in expected["cases"]:
        steps = [each.outputs[0].token_ids for each in llm.stream(tiny.as_prompt(case["prompt_token_ids"]), greedy)]
        assert [token for step in steps for token in step] == case["token_ids"]
        assert [len(step) - 1 for step in steps[1 : len(case["accepted_per_step"]) + 1]] == case["accepted_per_step"]
    counts = tiny.metrics(llm)
    rate = 1 + counts["spec_decode_num_accepted_tokens"] / counts["spec_decode_num_drafts"]
    assert rate == pytest.approx(expected["tokens_per_step"], rel=0.05)
    by_position = [metric.value for metric in llm.get_metrics() if metric.labels]
    assert (
        by_position[0] > by_position[1] > by_position[2] > 0
        and sum(by_position) == counts["spec_decode_num_accepted_tokens"]
    )


def test_a_head_in_a_gguf_file_of_its_own(shared, tmp_path):
    folder = shared / "checkpoints/qwen3next-gguf-mtp-trained"
    reader = gguf.GGUFReader(next(folder.glob("*.gguf")))
    for name, is_head in (("a.gguf", False), ("mtp-a.gguf", True)):
        writer = gguf.GGUFWriter(tmp_path / name, "qwen3next")
        for key, field in reader.fields.items():
            if not key.startswith("GGUF.") and key != "general.architecture":
                writer.add_key_value(
                    key, field.contents(), field.types[0], field.types[-1] if len(field.types) > 1 else None
                )
        for tensor in reader.tensors:
            if tensor.name.startswith("blk.4.") == is_head or not tensor.name.startswith("blk."):
                writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
        tiny.finish_gguf(writer)

    def drafts(path, **config):
        return draft_logprobs(LLM(path, **drafting(2, **config)), tiny.random_tokens(9), 2)[1]

    np.testing.assert_array_equal(drafts(tmp_path), drafts(folder))
    moved = (tmp_path / "mtp-a.gguf").rename(tmp_path / "head.gguf")
    np.testing.assert_array_equal(drafts(tmp_path / "a.gguf", model=moved), drafts(folder))
    with pytest.raises(BraidError, match="no MTP head"):
        drafts(tmp_path / "a.gguf")


@pytest.mark.parametrize("backend", ["reference", "native"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nested": True, "own_embedding": True, "eagle_aux_hidden_state_layer_ids": [5, 0, 3]},
        {"norm_before_fc": True, "norm_output": True},
        {"nested": True, "fc_norm": True, "norm_before_residual": False},
    ],
)
def test_eagle3_matches_a_plain_implementation(options, backend, tmp_path):
    target, eagle = tiny.build("llama", num_hidden_layers=8), Eagle(tmp_path / "head", **options)
    llm = LLM(
        tiny.save(target, tmp_path / "model"),
        backend=backend,
        max_num_batched_tokens=20,
        **drafting(3, model=eagle.folder),
    )
    seen, prompt = watch_drafts(llm), tiny.random_tokens(60)
    for _ in range(2):  # cold, then from the cache
        seen.clear()
        (result,) = llm.generate(tiny.as_prompt(prompt), SamplingParams(temperature=0, max_tokens=14, ignore_eos=True))
        tokens, got = prompt + result.outputs[0].token_ids, np.array([logprobs for _, logprobs in seen[:24]])
        expected = np.concatenate([eagle.logits(target, tokens[:position], 3) for position, _ in seen[:24:3]])
        assert np.isfinite(got).sum() == expected.size
        errors = tiny.errors(got[:, eagle.tokens], expected)
        assert errors.max() < 1e-4 if backend == "reference" else np.median(errors) < 0.003
    assert result.num_cached_tokens == 32


_REQUESTS = st.tuples(
    st.integers(0, 1), st.sampled_from([1, 2, 3, 29, 31, 32, 33, 64, 65, 97]), st.integers(1, 45), st.booleans()
)


@pytest.mark.parametrize("name", ["mimo", "qwen3-next", "qwen3.5", "mimo:eagle3", "qwen3-next:ngram", "llama:eagle3"])
@settings(max_examples=25)
@given(
    st.lists(_REQUESTS, min_size=1, max_size=5, unique_by=lambda request: request[:2]),
    st.integers(1, 5),
    st.lists(st.sampled_from([True, True, True, False]), min_size=1, max_size=9),
    st.sampled_from([3, 17, 512]),
    st.booleans(),
)
def test_speculation_never_changes_a_bit(headed, name, requests, count, pattern, chunk, is_crowded):
    folder, config = headed(name)
    prompts = [tiny.as_prompt(tiny.random_tokens(length, stem)) for stem, length, *_ in requests]
    varied = {
        "temperature": 0.8,
        "min_p": 0.01,
        "frequency_penalty": 0.3,
        "repetition_penalty": 1.2,
        "ignore_eos": False,
    }
    params = [
        SamplingParams(
            **{"temperature": 0, "ignore_eos": True} | (varied if is_sampled else {}),
            max_tokens=size,
            min_tokens=size // 2,
            seed=size,
            logprobs=2,
        )
        for *_, size, is_sampled in requests
    ]
    expected = LLM(folder, enable_prefix_caching=False, speculative_config=OFF).generate(prompts, params)
    options = {"max_model_len": 150, "max_num_batched_tokens": chunk, **drafting(count, **config)}
    least = engine_of(LLM(folder, **options)).cache.footprint.least_budget(150, chunk)
    llm = LLM(folder, kv_cache_memory_bytes=least if is_crowded else None, **options)
    script(llm, replies_of(expected), lambda position: pattern[position % len(pattern)])
    for _ in range(2):
        assert outputs(llm.generate(prompts, params)) == outputs(expected)
        engine_of(llm).cache.check()


@pytest.mark.parametrize("name", ["mimo", "qwen3-next"])
def test_the_reference_backend_rolls_back_too(headed, name):
    prompt, params = (
        tiny.as_prompt(tiny.random_tokens(20)),
        SamplingParams(temperature=0, max_tokens=50, ignore_eos=True),
    )
    expected = LLM(headed(name)[0], backend="reference", speculative_config=OFF).generate(prompt, params)
    llm = LLM(headed(name)[0], backend="reference", **drafting(3))
    script(llm, replies_of(expected), lambda position: position % 7 != 0)
    assert outputs(llm.generate(prompt, params)) == outputs(expected)
    assert tiny.metrics(llm)["spec_decode_num_accepted_tokens"] > 25


@pytest.mark.parametrize("name", ["mimo", "qwen3-next", "llama:eagle3"])
def test_drafts_do_not_depend_on_chunks_pauses_or_the_cache(headed, name):
    folder, config = headed(name)
    prompt, params = (
        tiny.as_prompt(tiny.random_tokens(65)),
        SamplingParams(temperature=0, max_tokens=90, ignore_eos=True),
    )

    def last_drafts(llm, pause=range(0)):
        engine_of(llm).draft_length.choose = lambda sequence, _: 4 * (len(sequence.token_ids) not in pause)
        seen = watch_drafts(llm, lambda position: 299)
        llm.generate(prompt, params)
        return np.array([logprobs for position, logprobs in seen if position > 144])

    warm = LLM(folder, **drafting(4, **config))
    expected = last_drafts(warm)
    np.testing.assert_array_equal(last_drafts(warm), expected)
    np.testing.assert_array_equal(
        last_drafts(LLM(folder, max_num_batched_tokens=7, **drafting(4, **config)), range(70, 141)), expected
    )


def test_drafts_come_from_early_and_recent_parts_of_a_large_vocabulary(tmp_path):
    folder = with_mtp(tiny.save(tiny.build("qwen3.5", vocab_size=40_000), tmp_path / "plain"), tmp_path / "model")
    drafts = []
    for options in (drafting(1), drafting(1) | {"backend": "reference"}, drafting(1, draft_vocabulary=1)):
        seen = watch_drafts(llm := LLM(folder, **options))
        llm.generate(tiny.as_prompt([5, 30_000, 39_999]), SamplingParams(max_tokens=3, logit_bias={7: 1e4}))
        drafts.append(seen[0][1])
    part, reference, whole = drafts
    allowed = np.isfinite(part)
    assert allowed[[0, 9000, 30_000, 39_999]].all() and allowed.sum() == 312 * 32 and np.isfinite(whole).all()
    assert np.array_equal(np.isfinite(reference), allowed) and np.ptp(part[allowed] - whole[allowed]) < 1e-5


@pytest.mark.parametrize(("stop_at", "max_tokens", "reason"), [(2, 5, "stop"), (4, 3, "length")])
@pytest.mark.parametrize("kind", ["token", "string"])
def test_e3_a_step_that_runs_past_the_end(headed, stop_at, max_tokens, reason, kind):
    letters = dict.fromkeys(range(64, 90), 50.0)
    common = {"temperature": 0, "logit_bias": letters, "frequency_penalty": 2, "repetition_penalty": 9, "logprobs": 0}
    llm = LLM(headed("qwen3-next")[0], **drafting(5))
    (free,) = llm.generate("Hi", SamplingParams(max_tokens=9, **common))
    script(llm, replies_of([free]), lambda position: True)
    tokens, text = free.outputs[0].token_ids, free.outputs[0].text
    stop = {"stop_token_ids": [tokens[stop_at]]} if kind == "token" else {"stop": text[stop_at]}
    steps = [each.outputs[0] for each in llm.stream("Hi", SamplingParams(max_tokens=max_tokens, **common, **stop))]
    assert [step.token_ids for step in steps] == [tokens[:1], tokens[1:3]] and len(steps[1].logprobs) == 2
    assert steps[1].finish_reason == reason and "".join(step.text for step in steps) == text[: 3 - (reason == "stop")]


@pytest.mark.parametrize(
    "change",
    [{"frequency_penalty": 2}, {"presence_penalty": 1.5}, {"logit_bias": {65: -100}}, {"min_p": 0.2, "temperature": 1}],
)
def test_e9_each_verified_position_sees_the_drafts_before_it(folder, change):
    params = SamplingParams(
        **{"temperature": 0, "max_tokens": 60, "seed": 0, "logit_bias": {65: 9, 66: 8}, "ignore_eos": True} | change
    )
    prompt, llm = (
        tiny.as_prompt([65] * 9 + [66, 65] * 9),
        LLM(folder, **drafting(4, method="ngram", prompt_lookup_min=1)),
    )
    assert outputs(llm.generate(prompt, params)) == outputs(LLM(folder).generate(prompt, params))
    assert tiny.metrics(llm)["spec_decode_num_draft_tokens"] > 0


@pytest.mark.parametrize("name", ["mimo", "qwen3-next"])
def test_e10_a_quantized_hybrid_at_every_draft_length(headed, name):
    params, replies = SamplingParams(temperature=0, max_tokens=200, ignore_eos=True, logprobs=0), []
    for count in (0, 1, 2, 3, 4, None):
        llm = LLM(headed(name)[0], quantization="q4_0", **drafting(count))
        if count:
            script(llm, replies_of(replies[0]), lambda position: position % 5 != 0)
        replies.append(llm.generate("Once", params))
        assert outputs(replies[-1]) == outputs(replies[0])
        assert (tiny.metrics(llm)["spec_decode_num_drafts"] > 0) == (count != 0)


@pytest.mark.parametrize("name", ["mimo", "qwen3-next"])
def test_e20_accepted_drafts_leave_checkpoints(headed, name):
    options, params = (
        {"hf_overrides": {"max_position_embeddings": 4096}},
        SamplingParams(temperature=0, max_tokens=99, ignore_eos=True, logprobs=0),
    )
    cold, warm = (
        LLM(headed(name)[0], enable_prefix_caching=False, speculative_config=OFF, **options),
        LLM(headed(name)[0], **drafting(3), **options),
    )

    def ask(token_ids):
        expected = cold.generate(tiny.as_prompt(token_ids), params)
        script(warm, replies_of(expected), lambda position: True)
        (result,) = warm.generate(tiny.as_prompt(token_ids), params)
        assert result.outputs == expected[0].outputs
        return result.outputs[0].token_ids, result.num_cached_tokens

    system = [*tiny.random_tokens(2000), 258]
    first, second, third = (system + tiny.random_tokens(40 + seed, seed) for seed in (1, 2, 3))
    reply, _ = ask(first)
    assert ask(second)[1] == ask(third)[1] == 1984 and ask(first)[1] > len(first) - 32
    assert ask([*first, *reply, 1, 2, 3])[1] > len(first + reply) - 33
    assert ask([*first[:-3], *reply[50:], 1])[1] > len(first) - 64


@pytest.mark.parametrize("extra", [{}, {"mtp.layers.0.self_attn.q_proj": {"bits": 16}, "mtp.fc": {"bits": 16}}])
def test_e21_a_plain_head_under_a_quantized_model(headed, extra, tmp_path):
    config = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "extra_config": extra}
    packed, plain = quantize(headed("qwen3-next")[0], tmp_path, config, {r"^model.*_proj\.weight": gptq(4, 32)})
    got, expected = (
        draft_logprobs(LLM(each, backend="reference", **drafting(1)), tiny.random_tokens(9), 1)
        for each in (packed, plain)
    )
    np.testing.assert_allclose(got, expected, atol=1e-5)
    stray = edit(
        shutil.copytree(packed, tmp_path / "stray"),
        lambda tensors, _: tensors.update({"mtp.more": tensors["mtp.norm.weight"]}),
    )
    for folder, words in (
        (stray, "unexpected tensor mtp.more"),
        (edit(packed, lambda tensors, _: tensors.pop("mtp.fc.weight")), "mtp.fc.weight is missing"),
    ):
        with pytest.raises(BraidError, match=words):
            LLM(folder)


def test_ngrams_follow_the_latest_longest_match(folder):
    llm, drafts = LLM(folder, **drafting(4, method="ngram")), []
    worker = engine_of(llm).executor
    execute, worker.execute = (
        worker.execute,
        lambda batch, draws: drafts.append(batch.token_ids[1:].tolist()) or execute(batch, draws),
    )
    for prompt, expected in [
        ([7, 1, 2, 3, 4, 5, 6, 8, 1, 2, 9, 7, 1], [3, 4, 5, 6]),
        ([1, 2, 3, 1], [3, 1, 2, 3]),
        ([2, 5], []),
    ]:
        drafts.clear()
        llm.generate(tiny.as_prompt(prompt), SamplingParams(max_tokens=6, logit_bias={2: 1e4}))
        assert drafts[1] == expected


class _Key:
    pass


def simulate(chance_at, cost, num_steps):
    """Tokens for each unit of time, where a step takes 1 + cost for each draft."""
    length, sequence, rng, tokens, seconds = AdaptiveLength(3), _Key(), np.random.default_rng(0), 0, 0.0
    for step in range(num_steps):
        count = length.choose(sequence, 1)
        accepted, spent = int(np.cumprod(rng.random(count) < chance_at(step)).sum()), 1 + cost * count
        length.note_step(1, 1 + count, count, spent * rng.uniform(0.97, 1.03))
        if count:
            length.note_drafts(sequence, count, accepted)
        tokens, seconds = tokens + 1 + accepted, seconds + spent
    return tokens / seconds


@pytest.mark.parametrize("cost", [0.1, 0.3, 0.6, 0.9])
@pytest.mark.parametrize("chance", [0, 0.3, 0.6, 0.85, 1])
def test_the_adaptive_length_is_nearly_the_best_fixed_one(chance, cost):
    best = max(sum(chance**power for power in range(count + 1)) / (1 + cost * count) for count in range(4))
    assert simulate(lambda _: chance, cost, 2000) > (0.94 if chance else 0.99) * best


def test_drafting_resumes_when_it_pays_again():
    assert simulate(lambda step: step > 300, 0.3, 800) > 1.55


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"method": "medusa"}, "medusa.*mtp, eagle3, ngram"),
        ({"method": "mtp"}, "no MTP head"),
        ({"num_speculative_tokens": 2}, "no MTP head"),
        ({"method": "ngram", "num_speculative_tokens": 33}, "from 0 to 32"),
        ({"method": "eagle3"}, "needs a model"),
        ({"method": "eagle3", "model": "/no/such/head"}, "no such file"),
        ({"tokens": 2}, "key 'tokens'"),
    ],
)
def test_bad_configs_are_named(folder, config, words):
    with pytest.raises(BraidError, match=words):
        LLM(folder, speculative_config=config)


def test_commands_show_tokens_per_step(headed, capsys):
    folder, flags = str(headed("mimo")[0]), ["--speculative-config", '{"num_speculative_tokens": 2}']
    assert main(["chat", folder, "-p", "Hi", "--max-tokens", "9", "--temperature", "0"]) == 0
    assert "tokens a step" in capsys.readouterr().err
    assert (
        main(
            [
                "bench",
                folder,
                "--prefill",
                "0",
                "--decode",
                "9",
                "--depth",
                "0",
                "--sequences",
                "2",
                "--rounds",
                "1",
                *flags,
            ]
        )
        == 0
    )
    assert "tokens a step" in capsys.readouterr().out
