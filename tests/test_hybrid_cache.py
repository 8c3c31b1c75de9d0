"""Hybrid models resume where an earlier request left off, and their windows stay small."""

import pytest
import tiny

from braid import LLM, SamplingParams

PARAMS = SamplingParams(temperature=0, max_tokens=75, ignore_eos=True, logprobs=1)
END = 258


@pytest.fixture(scope="module", params=["mimo", "qwen3-next", "qwen3.5"])
def load(request, saved):
    return lambda **options: LLM(saved(request.param)[1], hf_overrides={"max_position_embeddings": 8192}, **options)


@pytest.fixture
def ask(load):
    """Gives a prompt's reply and its cached tokens, once the reply has been checked against a cold run's."""
    warm, cold = load(), load(enable_prefix_caching=False)

    def run(token_ids):
        (result,), (expected,) = (llm.generate(tiny.as_prompt(token_ids), PARAMS) for llm in (warm, cold))
        assert result.outputs == expected.outputs
        return result.outputs[0].token_ids, result.num_cached_tokens

    return run


@pytest.mark.parametrize("num_respelled", [0, 3])
def test_a_next_turn_recomputes_at_most_64_old_tokens(ask, num_respelled):
    history, num_old = tiny.random_tokens(150), 0
    for turn in range(12):
        reply, num_cached = ask(history)
        assert num_old - 64 <= num_cached <= num_old
        history += reply[: len(reply) - num_respelled]
        num_old = len(history)
        history += [299, *tiny.random_tokens(7 + turn, turn)]


@pytest.mark.parametrize(("boundary", "question_length"), [([END], 700), ([], 100)])
def test_e20_a_system_prompt_with_several_questions(ask, boundary, question_length):
    system = tiny.random_tokens(2000) + boundary
    first, second, third = (system + tiny.random_tokens(question_length, seed) for seed in (1, 2, 3))
    assert ask(first)[1] == 0
    assert ask(second)[1] > 2000 - 64 and ask(third)[1] > 2000 - 32
    assert ask(first)[1] >= len(first) - 32


@pytest.mark.parametrize("length", [250, 256, 257, 259, 264])
def test_e20_a_history_that_omits_the_reasoning(ask, length):
    prompt = tiny.random_tokens(length)
    reply, _ = ask(prompt)
    assert ask(prompt[:-3] + reply[40:] + tiny.random_tokens(30, 1))[1] >= length - 64


def test_requests_that_branch_leave_a_checkpoint_there(ask):
    shared = tiny.random_tokens(330)
    hits = [ask(shared + tiny.random_tokens(600, seed))[1] for seed in (1, 2, 3)]
    assert hits[1] < 320 == hits[2]


def test_e14_requests_that_fit_alone_but_not_together(load):
    prompts = [tiny.as_prompt(tiny.random_tokens(100, seed)) for seed in range(4)]
    params = SamplingParams(temperature=0, max_tokens=380, ignore_eos=True, logprobs=0)
    crowded = load(max_model_len=480, max_num_batched_tokens=32, kv_cache_memory_bytes=210_000)
    alone = [crowded.generate(prompt, params)[0].outputs for prompt in prompts]
    assert [result.outputs for result in crowded.generate(prompts, params)] == alone
    assert tiny.metrics(crowded)["num_preemptions"] > 0


def test_window_memory_stays_flat_as_the_context_grows(saved):
    overrides, budget = {"max_position_embeddings": 8192}, 2**22
    llm = LLM(saved("mimo")[1], hf_overrides=overrides, kv_cache_memory_bytes=budget)
    page_bytes, window_page_bytes = 32 * 2 * (24 + 16), 32 * 2 * (24 + 16) * 2 * 2
    window_bytes = {}
    for length, _ in enumerate(
        llm.stream(tiny.as_prompt([1] * 10), SamplingParams(max_tokens=3100, ignore_eos=True)), 10
    ):
        window_bytes[length] = round(tiny.metrics(llm)["kv_cache_usage_perc"] * budget) - -(-length // 32) * page_bytes
    early, late = (max(window_bytes[length] for length in range(end - 64, end)) for end in (300, 3000))
    assert early == late == 3 * window_page_bytes
