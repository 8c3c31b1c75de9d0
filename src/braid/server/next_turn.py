"""Computes, while the engine is idle, the form that a conversation will have on its next turn.

Some templates drop earlier reasoning once a user speaks. The cache then has nothing of the history from there on.
"""

import asyncio
import contextvars
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from braid.config.sampling_params import SamplingParams
from braid.engine.sequence import IDLE_PRIORITY
from braid.errors import BraidError, EngineError
from braid.frontend.background import BackgroundDriver
from braid.frontend.prompts import PromptReader
from braid.frontend.request import Request

MAX_JOBS = 8
# So many tokens are left to the next turn. With the way back to a snapshot, it recomputes at most 64.
_FEW_TOKENS = 24


class NextTurns:
    """The jobs that compute next turns' beginnings. It is used on the event loop, and closed from anywhere."""

    def __init__(self, reader: PromptReader, driver: BackgroundDriver) -> None:
        self._reader = reader
        self._driver = driver
        self._jobs: dict[asyncio.Task[None], Request | None] = {}  # oldest first, with the request once it is made
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="braid-next-turns")  # no prompt waits behind it

    def start(self, render: Callable[[], list[int]], computed: Sequence[int], cache_salt: str | None) -> None:
        """Starts a job for the tokens that `render` returns, unless the `computed` ones cover them.

        If there are too many jobs, the oldest gives way: its user is the least likely to come back.
        """
        if len(self._jobs) == MAX_JOBS:
            self._cancel(next(iter(self._jobs)))
        work = self._run(lambda: self._request(render, computed, cache_salt))
        job = asyncio.create_task(work, context=contextvars.Context())  # it belongs to no HTTP request
        self._jobs[job] = None
        job.add_done_callback(lambda _: self._jobs.pop(job, None))

    def cancel_overtaken(self, arrived: Request) -> None:
        """Cancels the jobs whose next turn has come, and will compute the same."""
        for job, request in list(self._jobs.items()):
            if request is not None and _begins_with(arrived, request):
                self._cancel(job)

    async def cancel_all(self) -> None:
        """Cancels all jobs, and returns once the engine has been told to drop their work."""
        jobs = list(self._jobs)
        for job in jobs:
            self._cancel(job)
        await asyncio.gather(*jobs, return_exceptions=True)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _cancel(self, job: asyncio.Task[None]) -> None:
        del self._jobs[job]
        job.cancel()

    async def _run(self, make_request: Callable[[], Request | None]) -> None:
        job = asyncio.current_task()
        assert job is not None
        if not self._driver.is_alive:
            return
        # The template may refuse the history, the context may be full, or the engine may stop. The next turn says so.
        with suppress(BraidError, EngineError):
            request = await asyncio.get_running_loop().run_in_executor(self._thread, make_request)
            if request is None:
                return
            self._jobs[job] = request
            subscription = self._driver.subscribe()
            subscription.submit([request])
            try:
                async for _ in subscription:
                    pass
            finally:
                subscription.abort()

    def _request(
        self, render: Callable[[], list[int]], computed: Sequence[int], cache_salt: str | None
    ) -> Request | None:
        """Returns the request that reads the next turn's beginning, or None if nothing would be gained. It blocks."""
        token_ids = render()
        num_needed = max(len(token_ids) - _FEW_TOKENS, 0)
        if token_ids[:num_needed] == computed[:num_needed]:
            return None
        prompt = {"prompt_token_ids": token_ids, "cache_salt": cache_salt}
        params = SamplingParams(temperature=0, detokenize=False, seed=0)  # a seed of its own leaves others' unchanged
        return self._reader.request(prompt, params, priority=IDLE_PRIORITY, is_prefill_only=True)


def _begins_with(request: Request, other: Request) -> bool:
    """Returns whether a request shares the cache with another, and has all but the last few tokens of its prompt."""
    if request.choices[0].sequence.cache_salt != other.choices[0].sequence.cache_salt:
        return False
    num_needed = max(len(other.prompt_token_ids) - _FEW_TOKENS, 0)
    return request.prompt_token_ids[:num_needed] == other.prompt_token_ids[:num_needed]
