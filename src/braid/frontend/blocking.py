"""Shares one engine among callers that block."""

import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager

from braid.config.outputs import Metric, RequestOutput
from braid.errors import BraidError
from braid.frontend.logprobs import spell_out
from braid.frontend.request import Request
from braid.frontend.tracker import RequestTracker


class BlockingDriver:
    """Drives an engine with no thread of its own: whichever caller waits for a result takes the next step."""

    def __init__(self, tracker: RequestTracker) -> None:
        self._tracker: RequestTracker | None = tracker  # None once it is closed
        self._abandoned: deque[Request] = deque()  # for the lock's next holder to abort
        self._lock = threading.Lock()
        # A thread holds this while it waits for the lock, so that one that steps in a loop cannot win the lock back.
        self._turnstile = threading.Lock()

    @property
    def is_alive(self) -> bool:
        return self._tracker is not None

    def generate(self, requests: list[Request], *, show_progress: bool = False) -> list[RequestOutput]:
        """Runs the requests together, and returns their whole results in order."""
        with self.running(requests):
            awaited = _with_progress_bar(requests) if show_progress and len(requests) > 1 else requests
            return [self.wait(request, until_finished=True) for request in awaited]

    def stream(self, request: Request) -> Generator[RequestOutput, None, None]:
        """Runs a request, and yields what is new after each step. Closing the generator aborts the request."""
        with self.running([request]):
            while not (output := self.wait(request, until_finished=False)).finished:
                yield output
        yield output

    @contextmanager
    def running(self, requests: list[Request]) -> Iterator[None]:
        """Queues the requests, and aborts what is left of them when the block ends."""
        try:
            with self.between_steps() as tracker:
                for request in requests:
                    tracker.add(request)
            yield
        finally:
            # The lock cannot be taken here: the garbage collector may close a stream in the middle of a step.
            self._abandoned.extend(request for request in requests if not request.finished)

    def wait(self, request: Request, *, until_finished: bool) -> RequestOutput:
        """Steps until a running request has anything new, or until it has finished, and returns what is new."""
        while True:
            with self.between_steps() as tracker:
                if request.finished or (not until_finished and request.has_news):
                    result = request.report()
                    break
                tracker.step()
        return spell_out(result)  # while other callers step

    @contextmanager
    def between_steps(self) -> Iterator[RequestTracker]:
        """Lends the tracker to this thread alone, once the step that is under way has ended."""
        with self._turnstile:
            self._lock.acquire()
        try:
            if self._tracker is None:
                raise BraidError("this LLM is closed")
            while self._abandoned:
                self._tracker.abort(self._abandoned.popleft())
            yield self._tracker
        finally:
            self._lock.release()

    def metrics(self) -> list[Metric]:
        with self.between_steps() as tracker:
            return tracker.metrics()

    def close(self) -> None:
        with self._turnstile, self._lock:
            self._tracker = None


def _with_progress_bar(requests: list[Request]) -> Iterable[Request]:
    from tqdm import tqdm

    return tqdm(requests, desc="Generating", unit="prompt", disable=None)  # None: only on a terminal
