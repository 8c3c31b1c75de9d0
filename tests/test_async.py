"""The engine for asyncio."""

import asyncio

import pytest
import tiny

from braid import AsyncLLM, BraidError, SamplingParams


def test_a_step_that_fails_ends_its_requests_and_no_later_ones(folder, monkeypatch):
    async def run():
        async with AsyncLLM(folder) as engine:
            with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="failed in a step"):
                patch.setattr("braid.runtime.worker.Worker.execute", lambda *_: 1 / 0)
                await anext(engine.stream("a"))
            assert [output.finished async for output in engine.stream("a", SamplingParams(max_tokens=1))] == [True]

    asyncio.run(run())


def test_the_async_engine_streams_and_aborts(folder, llm):
    params = SamplingParams(seed=3, max_tokens=40, ignore_eos=True)
    endless = SamplingParams(max_tokens=None, ignore_eos=True, n=64)

    async def text_of(stream):
        return "".join([output.outputs[0].text async for output in stream])

    async def run():
        async with AsyncLLM(folder) as engine:
            texts = await asyncio.gather(*(text_of(engine.stream(prompt, params)) for prompt in "abc"))
            assert texts == [each.outputs[0].text for each in llm.generate(list("abc"), params)]
            async for output in engine.stream_chat([{"role": "user", "content": "Hi"}], endless, request_id="mine"):
                await engine.abort(output.request_id)
            assert output.finished and output.request_id == "mine" and output.outputs[-1].finish_reason == "abort"
            await anext(stream := engine.stream("a", endless))
            await stream.aclose()
            with pytest.raises(BraidError, match="empty"):
                await text_of(engine.stream(""))
            await text_of(engine.stream("a", params))
            assert tiny.metrics(engine)["num_requests_running"] == tiny.metrics(engine)["num_requests_waiting"] == 0
            await anext(stream := engine.stream("a", endless))
        with pytest.raises(RuntimeError, match="shut down"):
            await text_of(stream)

    asyncio.run(run())
