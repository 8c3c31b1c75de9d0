"""The Python interface."""

import gc
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny
import torch

from braid import LLM, BraidError, SamplingParams


def greedy(**options):
    return SamplingParams(temperature=0, **{"ignore_eos": True} | options)


def reply(llm, params, prompt="Hello"):
    return llm.generate(prompt, params)[0].outputs[0]


def letters_only(**options):
    """Keeps a random model to printable ASCII, so that a token is a character."""
    return SamplingParams(seed=1, logit_bias=dict.fromkeys(range(64, 90), 30.0), **options)


def test_greedy_with_a_repetition_penalty_matches_transformers(saved, llm):
    prompt = tiny.random_tokens(10)
    expected = saved("llama")[0].generate(
        torch.tensor([prompt]), max_new_tokens=30, do_sample=False, repetition_penalty=1.3, eos_token_id=None
    )
    got = reply(llm, greedy(max_tokens=30, repetition_penalty=1.3), tiny.as_prompt(prompt))
    assert got.token_ids == expected[0, 10:].tolist()


def test_presence_and_frequency_penalties_count_only_the_reply(llm):
    got = reply(llm, greedy(max_tokens=60, presence_penalty=-0.5, frequency_penalty=0.3, logprobs=-1))
    counts = np.zeros(tiny.VOCAB_SIZE)
    for token, entry in zip(got.token_ids, got.logprobs, strict=True):
        raw = np.array([entry[other].logprob for other in range(len(entry))])
        assert token == np.argmax(raw + np.where(counts > 0, 0.5, 0) - 0.3 * counts)
        counts[token] += 1
    assert counts.max() > 1


def test_results_come_in_order_with_their_own_parameters(llm):
    results = llm.generate(["one", {"prompt": "two"}, tiny.as_prompt([5])], [greedy(max_tokens=n) for n in (9, 2, 5)])
    assert [result.prompt for result in results] == ["one", "two", None]
    assert [len(result.outputs[0].token_ids) for result in results] == [9, 2, 5]
    assert all(result.finished for result in results)
    assert all(result.outputs[0].finish_reason == "length" for result in results)


def test_logprobs_of_the_reply_and_the_prompt(llm):
    (result,) = llm.generate("Hello", SamplingParams(seed=3, max_tokens=8, logprobs=0, prompt_logprobs=2))
    (choice,) = result.outputs
    assert [list(entry) for entry in choice.logprobs] == [[token] for token in choice.token_ids]
    chosen = [entry[token].logprob for token, entry in zip(choice.token_ids, choice.logprobs, strict=True)]
    assert choice.cumulative_logprob == pytest.approx(sum(chosen))
    assert result.prompt_logprobs[0] is None
    assert len(result.prompt_logprobs) == 5
    whole = llm.generate("Hello", SamplingParams(prompt_logprobs=-1))[0].prompt_logprobs
    for token, letter, few, every in zip(
        result.prompt_token_ids[1:], "ello", result.prompt_logprobs[1:], whole[1:], strict=True
    ):
        assert few[token].decoded_token == letter
        assert {1, 2} <= {entry.rank for entry in few.values()}
        assert few == {listed: every[listed] for listed in few}
        assert sum(np.exp(entry.logprob) for entry in every.values()) == pytest.approx(1, abs=1e-5)


def test_seeds_and_choices(llm):
    def texts(seed):
        return [tuple(choice.token_ids) for choice in llm.generate("Hi", SamplingParams(n=4, seed=seed))[0].outputs]

    assert texts(0) == texts(0)
    assert len({*texts(0), *texts(1)}) == 8
    assert texts(None) != texts(None)


def test_an_engine_seed_serves_unseeded_requests(folder):
    first, second = (reply(LLM(folder, seed=5), SamplingParams()) for _ in range(2))
    assert first == second


def test_more_choices_than_can_run_at_once(folder):
    (result,) = LLM(folder, max_num_seqs=2).generate("Hi", SamplingParams(n=7))
    assert [choice.index for choice in result.outputs] == list(range(7))


def test_stop_strings_and_tokens(llm):
    free = reply(llm, letters_only(max_tokens=30))
    stop = free.text[10:13]
    end = free.text.index(stop)
    stopped = reply(llm, letters_only(max_tokens=30, stop=stop, logprobs=0))
    assert (stopped.text, stopped.finish_reason, stopped.stop_reason) == (free.text[:end], "stop", stop)
    assert stopped.token_ids == free.token_ids[: end + 3]
    assert len(stopped.logprobs) == end + 3
    assert reply(llm, letters_only(stop=[stop], include_stop_str_in_output=True)).text == free.text[: end + 3]

    token = free.token_ids[6]
    end = free.token_ids.index(token)
    stopped = reply(llm, letters_only(stop_token_ids=[token]))
    assert (stopped.text, stopped.token_ids, stopped.stop_reason) == (free.text[:end], free.token_ids[: end + 1], token)


def test_end_of_sequence(llm):
    eager = {"logit_bias": {258: 100.0}, "max_tokens": 6}
    ended = reply(llm, SamplingParams(**eager))
    assert (ended.text, ended.token_ids, ended.finish_reason, ended.stop_reason) == ("", [258], "stop", None)
    assert reply(llm, SamplingParams(**eager, min_tokens=3)).token_ids[3:] == [258]
    assert reply(llm, SamplingParams(**eager, ignore_eos=True, skip_special_tokens=False)).text == "<|im_end|>" * 6


@pytest.mark.parametrize("max_tokens", [None, 10_000])
def test_a_reply_may_fill_the_context(llm, max_tokens):
    got = reply(llm, greedy(max_tokens=max_tokens), tiny.as_prompt([1] * 250))
    assert (len(got.token_ids), got.finish_reason) == (6, "length")


def test_a_stream_adds_up_to_the_whole_result(llm):
    params = SamplingParams(n=2, seed=2, max_tokens=100, logprobs=1, ignore_eos=True)
    parts = [choice for output in llm.stream("Hello", params) for choice in output.outputs]
    for whole in llm.generate("Hello", params)[0].outputs:
        own = [part for part in parts if part.index == whole.index]
        assert "".join(part.text for part in own) == whole.text == llm.get_tokenizer().decode(whole.token_ids, True)
        assert [entry for part in own for entry in part.logprobs] == whole.logprobs
        assert [part.finish_reason for part in own] == [None] * 99 + ["length"]


def test_closing_a_stream_aborts_it(llm):
    stream = llm.stream("Hello", greedy(max_tokens=200))
    next(stream)
    assert tiny.metrics(llm)["num_requests_running"] == 1
    stream.close()
    assert tiny.metrics(llm)["num_requests_running"] == tiny.metrics(llm)["kv_cache_usage_perc"] == 0


def test_an_interrupted_step_harms_no_other_request(folder, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    llm = LLM(folder)
    params = greedy(max_tokens=60)
    stream = llm.stream("Hello", params)
    tokens = next(stream).outputs[0].token_ids
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("braid.engine.Sequence.accept", interrupt)
        llm.generate("Other", params)
    tokens += [token for output in stream for token in output.outputs[0].token_ids]
    assert tokens == reply(llm, params).token_ids
    assert tiny.metrics(llm)["kv_cache_usage_perc"] == tiny.metrics(llm)["num_requests_waiting"] == 0


def test_threads_and_several_models_share_a_process(llm, saved):
    other = LLM(saved("granite-moe")[1])
    jobs = [(model, f"prompt {number}") for number in range(8) for model in (llm, other)]
    expected = [reply(model, greedy(max_tokens=40), prompt) for model, prompt in jobs]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda job: reply(job[0], greedy(max_tokens=40), job[1]), jobs)) == expected


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="counts threads in /proc")
def test_closing_frees_the_threads(folder):
    gc.collect()
    before = set(os.listdir("/proc/self/task"))
    with LLM(folder, num_threads=9) as llm:
        assert len(set(os.listdir("/proc/self/task")) - before) >= 8
    assert len(set(os.listdir("/proc/self/task")) - before) < 8
    with pytest.raises(BraidError, match="closed"):
        llm.generate("Hello")


def test_a_chat_is_its_rendered_prompt(llm):
    messages = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    first, second = llm.chat([messages, messages], greedy())
    assert first.prompt == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert first.outputs == second.outputs == llm.generate(first.prompt, greedy())[0].outputs
    assert "".join(output.outputs[0].text for output in llm.stream_chat(messages, greedy())) == first.outputs[0].text


def test_metrics_count_tokens_and_cache_hits(folder):
    llm = LLM(folder, speculative_config={"num_speculative_tokens": 0})
    for _ in range(2):
        llm.generate(tiny.as_prompt(range(70)), greedy(max_tokens=5))
    counted = {"prompt_tokens": 140, "generation_tokens": 10, "request_success": 2}
    assert tiny.metrics(llm).items() >= (counted | {"prefix_cache_queries": 140, "prefix_cache_hits": 64}).items()


def test_the_checkpoints_sampling_defaults_serve_when_none_are_given(saved, tmp_path):
    folder = tiny.save(saved("llama")[0], tmp_path)
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 1, "temperature": 0.6}))
    assert reply(LLM(folder), None) == reply(LLM(folder), SamplingParams(temperature=0))


@pytest.mark.parametrize(
    ("prompt", "params", "cause"),
    [
        (tiny.as_prompt([1] * 300), {}, "has 300 tokens, but the maximum context length (max_model_len) is 256"),
        ("", {}, "empty"),
        ("\ud800", {}, "Unicode"),
        ([[1, 2]], {}, "prompt_token_ids"),
        (tiny.as_prompt([300]), {}, "from 0 to 299, not 300"),
        (tiny.as_prompt([1.5]), {}, "prompt token id"),
        ("a", {"logit_bias": {300: 1}}, "logit_bias"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"top_p": -0.1}, "top_p"),
        ("a", {"max_tokens": 0}, "max_tokens"),
        ("a", {"logprobs": 2**40}, "logprobs"),
        ("a", {"stop": [""]}, "stop"),
        ("a", {"min_tokens": 1, "stop_token_ids": range(300)}, "ruled out"),
    ],
)
def test_bad_requests_name_the_cause_and_leave_nothing_behind(llm, prompt, params, cause):
    with pytest.raises(BraidError, match=re.escape(cause)):
        llm.generate(["fine", prompt], SamplingParams(**params))
    assert tiny.metrics(llm)["num_requests_waiting"] == tiny.metrics(llm)["num_requests_running"] == 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_model_len": 5000}, "context of 1024"),
        ({"max_model_len": 512, "kv_cache_memory_bytes": 10_000}, "needs a cache of"),
        ({"backend": "other"}, "native, reference"),
        ({"device": "cuda"}, "cuda"),
        ({"backend": "reference", "device": "nowhere"}, "nowhere"),
        ({"num_threads": 0}, "num_threads"),
        ({"max_modle_len": 5}, "max_modle_len"),
    ],
)
def test_bad_options_name_the_cause(folder, options, cause):
    with pytest.raises(BraidError, match=cause):
        LLM(folder, **options)
