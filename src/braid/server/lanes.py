"""The threads on which requests are prepared. Each size of body has its own, so that none waits behind a far larger."""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")

LARGE_BODY_BYTES = 2**20
_THREADS_FROM_BYTES = {0: 4, 2**16: 4, LARGE_BODY_BYTES: 2}  # by the smallest body of each lane

body_bytes: contextvars.ContextVar[int] = contextvars.ContextVar("body_bytes", default=0)  # of the task's request


class Lanes:
    """Runs a request's work on the threads for the size of its body."""

    def __init__(self) -> None:
        self._pools = {
            smallest: ThreadPoolExecutor(num_threads, thread_name_prefix="braid-prompts")
            for smallest, num_threads in _THREADS_FROM_BYTES.items()
        }

    async def run(self, work: Callable[[], Result]) -> Result:
        pool = self._pools[max(smallest for smallest in self._pools if smallest <= body_bytes.get())]
        context = contextvars.copy_context()  # with the request's entry for the log
        return await asyncio.get_running_loop().run_in_executor(pool, context.run, work)
