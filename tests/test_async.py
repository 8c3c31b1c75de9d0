"""The engine for asyncio."""

import asyncio
import threading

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
            assert texts == [result.outputs[0].text for result in llm.generate(list("abc"), params)]
            async for output in engine.stream_chat([{"role": "user", "content": "Hi"}], endless, request_id="mine"):
                await engine.abort(output.request_id)
            assert output.finished
            assert output.request_id == "mine"
            assert output.outputs[-1].finish_reason == "abort"
            stream = engine.stream("a", endless)
            await anext(stream)
            await stream.aclose()
            with pytest.raises(BraidError, match="empty"):
                await text_of(engine.stream(""))
            await text_of(engine.stream("a", params))
            assert tiny.metrics(engine)["num_requests_running"] == tiny.metrics(engine)["num_requests_waiting"] == 0
            stream = engine.stream("a", endless)
            await anext(stream)
        with pytest.raises(RuntimeError, match="shut down"):
            await text_of(stream)

    asyncio.run(run())


def test_an_abort_during_preparation_ends_that_stream_and_frees_its_id(folder):
    params = SamplingParams(max_tokens=None, ignore_eos=True, n=64)
    may_go_on = threading.Event()

    def slow_prompt():
        may_go_on.wait(30)
        yield 5

    async def last_finish_reason(stream):
        outputs = [output async for output in stream]
        return outputs[-1].outputs[-1].finish_reason

    async def run():
        async with AsyncLLM(folder) as engine:
            stream = engine.stream({"prompt_token_ids": slow_prompt()}, params, request_id="mine")
            aborted = asyncio.create_task(last_finish_reason(stream))
            await asyncio.sleep(0)
            await engine.abort("mine")
            successor = engine.stream("a", params, request_id="mine")
            await anext(successor)
            may_go_on.set()
            assert await aborted == "abort"
            await engine.abort("mine")
            assert await last_finish_reason(successor) == "abort"

    asyncio.run(run())


def test_an_engine_that_is_dropped_stops_its_thread(folder):
    before = set(threading.enumerate())
    engine = AsyncLLM(folder)
    (thread,) = (thread for thread in set(threading.enumerate()) - before if thread.name == "braid-engine")
    del engine
    assert not thread.is_alive()
