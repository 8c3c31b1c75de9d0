"""Prompts that are given as embeddings."""

import asyncio

import ml_dtypes
import numpy as np
import pytest
import tiny
import torch

from braid import LLM, AsyncLLM, BraidError, SamplingParams

TOKENS = tiny.random_tokens(75)
PARAMS = SamplingParams(temperature=0.8, seed=1, max_tokens=12, logprobs=5, ignore_eos=True)


def rows_of(model, token_ids):
    return model.get_input_embeddings().weight[token_ids].detach().numpy()


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("name", ["granite-moe:ngram", "mimo", "qwen3-next", "glm-4.5", "qwen3-moe:eagle3"])
def test_the_tables_rows_give_the_same_bits_as_their_ids(saved, headed, name, backend):
    model, _ = saved(name.partition(":")[0])
    folder, drafter = headed(name)
    options = {"max_num_batched_tokens": 29, "speculative_config": drafter | {"num_speculative_tokens": 2}}
    with LLM(folder, backend=backend, **options) as llm:
        (from_ids,) = llm.generate(tiny.as_prompt(TOKENS), PARAMS)
        (from_rows,) = llm.generate({"prompt_embeds": rows_of(model, TOKENS)}, PARAMS)
    assert from_rows.num_cached_tokens == 0
    assert from_rows.prompt_token_ids == [0] * len(TOKENS)
    assert from_rows.outputs[0].token_ids == from_ids.outputs[0].token_ids
    if backend == "native":
        assert from_rows.outputs == from_ids.outputs
    else:  # whose sums depend on the number of rows in a step, and so on the drafts
        assert from_rows.outputs[0].cumulative_logprob == pytest.approx(
            from_ids.outputs[0].cumulative_logprob, rel=1e-5
        )


@pytest.mark.parametrize("name", ["granite", "qwen3-next"])
def test_any_rows_give_the_logits_of_transformers(saved, name):
    model, folder = saved(name)
    rows = 0.1 * torch.randn(len(TOKENS), 64, generator=torch.Generator().manual_seed(0))
    params = SamplingParams(max_tokens=1, prompt_logprobs=-1)
    with LLM(folder, backend="reference", max_num_batched_tokens=29) as llm:
        (result,) = llm.generate({"prompt_embeds": rows, "prompt_token_ids": TOKENS}, params)
    got = [[entry[token].logprob for token in range(tiny.VOCAB_SIZE)] for entry in result.prompt_logprobs[1:]]
    expected = model(inputs_embeds=rows[None]).logits[0, :-1].detach()
    assert tiny.errors(np.array(got), expected).max() < 1e-4


@pytest.mark.parametrize("name", ["llama", "qwen3-next"])
def test_the_cache_knows_rows_by_their_contents(saved, name):
    model, folder = saved(name)
    rows = rows_of(model, TOKENS)
    changed = rows.copy()
    changed[40, 3] += 0.5
    with LLM(folder, enable_prefix_caching=False) as llm:
        (uncached,) = llm.generate({"prompt_embeds": changed}, PARAMS)
    with LLM(folder) as llm:
        first, again, other = (
            llm.generate({"prompt_embeds": array}, PARAMS)[0] for array in (rows, rows.copy(), changed)
        )
        (zeros,) = llm.generate(tiny.as_prompt([0] * len(TOKENS)), PARAMS)
    assert [result.num_cached_tokens for result in (first, again, other, zeros)] == [0, 64, 32, 0]
    assert again.outputs == first.outputs
    assert other.outputs == uncached.outputs
    assert other.outputs != first.outputs


def test_rows_and_ids_share_a_batch_and_every_kind_of_array_serves(saved, llm):
    rows = rows_of(saved("llama")[0], TOKENS[:9])  # which bfloat16 holds exactly
    arrays = [
        rows.tolist(),
        rows[None],
        np.asfortranarray(rows, np.float64),
        rows.astype(ml_dtypes.bfloat16),
        torch.tensor(rows, dtype=torch.bfloat16, requires_grad=True),
    ]
    from_ids, *from_rows = llm.generate(
        [tiny.as_prompt(TOKENS[:9]), *({"prompt_embeds": array} for array in arrays)], PARAMS
    )
    assert [result.outputs for result in from_rows] == [from_ids.outputs] * len(arrays)


def test_an_asyncio_caller_may_give_rows(saved, llm):
    model, folder = saved("llama")

    async def tokens():
        async with AsyncLLM(folder) as async_llm:
            stream = async_llm.stream({"prompt_embeds": rows_of(model, TOKENS)}, PARAMS)
            return [token async for result in stream for token in result.outputs[0].token_ids]

    assert asyncio.run(tokens()) == llm.generate(tiny.as_prompt(TOKENS), PARAMS)[0].outputs[0].token_ids


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ({"prompt_embeds": np.ones((3, 63))}, r"shape \[tokens, 64\], not \[3, 63\]"),
        ({"prompt_embeds": np.ones(64)}, r"not \[64\]"),
        ({"prompt_embeds": np.ones((2, 3, 64))}, r"not \[2, 3, 64\]"),
        ({"prompt_embeds": [[1.0] * 64, [1.0]]}, "uneven"),
        ({"prompt_embeds": [["1"] * 64]}, "not of str"),
        ({"prompt_embeds": None}, "not of object"),
        ({"prompt_embeds": np.ones((0, 64))}, "the prompt is empty"),
        ({"prompt_embeds": np.ones((256, 64))}, "the prompt has 256 tokens"),
        ({"prompt_embeds": [[0.0] * 64, [np.nan] * 64]}, "row 1 of prompt_embeds"),
        ({"prompt_embeds": np.full((1, 64), 1e300)}, "row 0 of prompt_embeds"),
        ({"prompt_embeds": np.ones((3, 64)), "prompt_token_ids": [1, 2]}, "3 rows, but prompt_token_ids has 2"),
    ],
)
def test_bad_rows_are_refused_by_their_cause(llm, prompt, cause):
    with pytest.raises(BraidError, match=cause):
        llm.generate(prompt)


def test_scoring_a_prompt_needs_its_ids(llm):
    with pytest.raises(BraidError, match="prompt_logprobs needs prompt_token_ids"):
        llm.generate({"prompt_embeds": np.ones((3, 64))}, SamplingParams(prompt_logprobs=0))


def test_rows_can_be_turned_off(folder):
    with LLM(folder, enable_prompt_embeds=False) as llm, pytest.raises(BraidError, match="enable_prompt_embeds"):
        llm.generate({"prompt_embeds": np.ones((3, 64))})
