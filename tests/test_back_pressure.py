"""An unread reply stops growing, resumes with the same tokens once it is read, and is ended if it never is."""

import asyncio
import json

from servers import serving

from braid import AsyncLLM, SamplingParams
from braid.frontend.background import BackgroundDriver
from braid.frontend.frontend import Frontend

NUM_CHOICES = 4
LONG = SamplingParams(n=NUM_CHOICES, max_tokens=400, logprobs=20, seed=1, ignore_eos=True)
PATIENCE_SECONDS = 60


def num_generated(metrics):
    return next(metric.value for metric in metrics if metric.name == "braid:generation_tokens")


async def until(condition):
    async with asyncio.timeout(PATIENCE_SECONDS):
        while not condition():
            await asyncio.sleep(0.01)


async def tokens_from(subscription):
    tokens = [[] for _ in range(NUM_CHOICES)]
    async with asyncio.timeout(PATIENCE_SECONDS):
        async for _, result in subscription:
            for output in result.outputs:
                tokens[output.index] += output.token_ids
    return tokens


def test_an_unread_reply_pauses_gives_way_and_resumes_with_the_same_tokens(folder):
    async def run(frontend):
        def submit(**options):
            subscription = frontend.driver.subscribe(**options)
            subscription.submit([frontend.reader.request("Hello", LONG)])
            return subscription

        unread = submit(pauses_unread=True)
        await until(lambda: num_generated(frontend.metrics()) > 0 and frontend.driver.turn is None)
        assert num_generated(frontend.metrics()) < NUM_CHOICES * LONG.max_tokens
        expected = await tokens_from(submit())  # it needs the places that the paused sequences have
        assert await tokens_from(unread) == expected

    with Frontend(folder, {"max_num_seqs": NUM_CHOICES}, BackgroundDriver) as frontend:
        asyncio.run(run(frontend))


def test_a_stream_in_python_goes_on_while_its_reader_is_elsewhere(folder):
    async def run():
        async with AsyncLLM(folder) as llm:
            stream = llm.stream("Hello", LONG)
            await anext(stream)
            await until(lambda: num_generated(llm.get_metrics()) == NUM_CHOICES * LONG.max_tokens)
            assert [result.finished async for result in stream][-1]

    asyncio.run(run())


def test_a_client_that_reads_nothing_is_cut_off(folder):
    fields = {"prompt": "a" * 190, "echo": True, "logprobs": 20}  # the echoes fill the socket at once
    fields |= {"n": 64, "max_tokens": 800, "ignore_eos": True, "stream": True}
    body = json.dumps(fields).encode()
    head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nx-request-id: deaf\r\nContent-Length: {len(body)}\r\n\r\n"
    constants = {"server.connection.UNREAD_SECONDS": 2, "server.connection.CHECK_SECONDS": 0.1}
    with serving(folder, constants=constants) as server, server.connect(head.encode() + body):
        assert "read nothing for 2 seconds" in server.line_with("id deaf")
        server.wait_until_idle()
        assert server.metrics()["generation_tokens_total"] < 32_000
