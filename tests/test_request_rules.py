"""Allowed tokens, bad words, truncated prompts, priorities, and the limits on a request's size."""

import asyncio
import contextlib
import pickle
import tracemalloc

import numpy as np
import pytest
import tiny
import torch

from braid import LLM, AsyncLLM, BraidError, SamplingParams


def greedy(**options):
    return SamplingParams(temperature=0, ignore_eos=True, **options)


def test_allowed_tokens_and_bad_words_match_transformers(saved, llm):
    encode = llm.get_tokenizer().encode
    allowed = encode("abcd")
    prompt = tiny.random_tokens(10)
    free = llm.generate(tiny.as_prompt(prompt), greedy(max_tokens=40, allowed_token_ids=allowed))[0].outputs[0].text
    words = [free[:2], free[5:8], free[0] * 2]
    expected = saved("llama")[0].generate(
        torch.tensor([prompt]),
        max_new_tokens=40,
        do_sample=False,
        eos_token_id=None,
        bad_words_ids=[encode(word) for word in words],
        prefix_allowed_tokens_fn=lambda *_: allowed,
    )
    params = greedy(max_tokens=40, allowed_token_ids=allowed, bad_words=words)
    (got,) = llm.generate(tiny.as_prompt(prompt), params)[0].outputs
    assert got.token_ids == expected[0, 10:].tolist()
    assert not any(word in got.text for word in words)


def test_a_bad_word_outweighs_a_bias_and_does_not_begin_in_the_prompt(llm):
    a, b = llm.get_tokenizer().encode("ab")
    options = {"logit_bias": {a: 100, b: 50}, "max_tokens": 6}
    assert llm.generate("aa", greedy(bad_words=["a"], **options))[0].outputs[0].text == "bbbbbb"
    assert llm.generate("aa", greedy(bad_words=[" aaa"], **options))[0].outputs[0].text == "aabaab"


def test_filters_narrow_a_grammar_which_can_still_end(llm):
    options = {"allowed_token_ids": llm.get_tokenizer().encode("abxy"), "bad_words": ["a"]}
    (choice,) = llm.generate("Hi", SamplingParams(structured_outputs={"regex": "[a-f]{5}"}, **options))[0].outputs
    assert (choice.text, choice.finish_reason) == ("bbbbb", "stop")
    with pytest.raises(BraidError, match="allowed_token_ids or bad_words rule out"):
        llm.generate("Hi", SamplingParams(structured_outputs={"regex": "[c-f]"}, **options))


def test_top_p_of_zero_keeps_the_best_token(llm):
    best, expected = llm.generate(["Hi"] * 2, [SamplingParams(top_p=0, ignore_eos=True), greedy()])
    assert best.outputs == expected.outputs


@pytest.mark.parametrize(("limit", "num_kept"), [(5, 5), (-1, 250)])
@pytest.mark.parametrize("length", [300, 400_000])
def test_a_truncated_prompt_is_its_last_tokens(llm, length, limit, num_kept):
    text = "".join(map(str, range(length)))[:length]
    tokenizer = llm.get_tokenizer()
    params = greedy(max_tokens=6, truncate_prompt_tokens=limit)
    (expected,) = llm.generate(text[-num_kept:], greedy(max_tokens=6))
    for result in llm.generate([text, tiny.as_prompt(tokenizer.encode(text[-999:]))], params):
        assert (result.prompt_token_ids, result.outputs) == (expected.prompt_token_ids, expected.outputs)
    (result,) = llm.chat([{"role": "user", "content": text}], params)
    whole = tokenizer.apply_chat_template([{"role": "user", "content": text[-999:]}], add_generation_prompt=True)
    assert result.prompt_token_ids == whole[-num_kept:]
    assert result.prompt == tokenizer.decode(whole[-num_kept:])


def test_embeddings_are_truncated_too(saved, llm):
    rows = np.random.default_rng(0).normal(size=(300, saved("llama")[0].config.hidden_size))
    (got,) = llm.generate({"prompt_embeds": rows}, greedy(truncate_prompt_tokens=9))
    assert got.outputs == llm.generate({"prompt_embeds": rows[-9:]}, greedy())[0].outputs


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"thinking_token_budget": -1}, "thinking_token_budget"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"allowed_token_ids": []}, "allowed_token_ids must have at least one"),
        ({"allowed_token_ids": [tiny.VOCAB_SIZE]}, "allowed_token_ids"),
        ({"bad_words": [""]}, "bad_words must not be empty"),
        ({"bad_words": ["a" * 257]}, "at most 256 characters"),
        ({"bad_words": ["a"] * 4097}, "bad_words may have at most 4096"),
        ({"bad_words": ["a" * 256] * 257}, "at most 65536 characters"),
    ],
)
def test_bad_values_are_refused_by_name(llm, options, message):
    with pytest.raises(BraidError, match=message):
        llm.generate("Hi", SamplingParams(**options))


def test_python_takes_biases_and_stops_for_a_whole_vocabulary():
    tokens = range(250_000)
    params = SamplingParams(logit_bias=dict.fromkeys(tokens, -1), stop_token_ids=tokens, stop=map(str, tokens))
    assert len(params.logit_bias) == len(params.stop_token_ids) == len(params.stop) == len(tokens)


@pytest.mark.parametrize("priority", [1, [1], [1, 0.5], [0, 2**63]])
def test_bad_priorities_are_refused(llm, priority):
    with pytest.raises(BraidError, match="priority"):
        llm.generate(["a", "b"], priority=priority)


def test_a_lower_priority_runs_first(folder):
    with LLM(folder, max_num_seqs=1, max_model_len=256) as llm:
        results = llm.generate(["a" * 100 + end for end in "xyz"], greedy(max_tokens=1), priority=[3, -1, 0])
    assert [result.num_cached_tokens for result in results] == [96, 0, 96]


def test_an_asynchronous_stream_takes_a_priority(folder):
    async def texts(llm, priority):
        return [output.outputs[0].text async for output in llm.stream("Hi", greedy(max_tokens=2), priority=priority)]

    with contextlib.closing(AsyncLLM(folder, max_model_len=256)) as llm:
        assert asyncio.run(texts(llm, -5)) == asyncio.run(texts(llm, 0))
        with pytest.raises(BraidError, match="priority"):
            asyncio.run(texts(llm, 2**63))


def test_choices_do_not_each_keep_a_copy_of_the_prompt(folder):
    length = 2000
    num_choices = 400
    with LLM(folder, max_model_len=2048, max_num_seqs=8, hf_overrides={"max_position_embeddings": 2048}) as llm:
        prompt = tiny.as_prompt(tiny.random_tokens(length))
        llm.generate(prompt, greedy(max_tokens=1))
        tracemalloc.start()
        try:
            llm.generate(prompt, SamplingParams(n=num_choices, max_tokens=1, repetition_penalty=1.1))
            _, peak_bytes = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert peak_bytes < num_choices * length * 8 / 2


def test_logprobs_are_plain_data(llm):
    (result,) = llm.generate("Hi", greedy(logprobs=2, prompt_logprobs=2))
    assert {type(entries) for entries in result.outputs[0].logprobs + result.prompt_logprobs[1:]} == {dict}
    assert pickle.loads(pickle.dumps(result)) == result
