"""Shares one engine among callers that block. It has no thread: whoever waits for a result takes the next step."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from braid.config.outputs import RequestOutput
from braid.errors import BraidError
from braid.frontend.request import Request
from braid.frontend.tracker import Ledger


class Dispatcher:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger: Ledger | None = ledger
        self._abandoned: deque[Request] = deque()
        self._lock, self._turnstile = threading.Lock(), threading.Lock()

    @contextmanager
    def ledger(self) -> Iterator[Ledger]:
        """Between two steps."""
        with self._turnstile:  # or a thread that steps in a loop would win the lock back every time
            self._lock.acquire()
        try:
            if self._ledger is None:
                raise BraidError("this LLM is closed")
            while self._abandoned:
                self._ledger.abort(self._abandoned.popleft())
            yield self._ledger
        finally:
            self._lock.release()

    @contextmanager
    def running(self, requests: Iterable[Request]) -> Iterator[None]:
        """Queues the requests, and aborts what is left of them at the end."""
        try:
            with self.ledger() as ledger:
                for request in requests:
                    ledger.add(request)
            yield
        finally:
            # Left for the lock's next holder: the collector may close a stream in the middle of a step.
            self._abandoned.extend(request for request in requests if not request.finished)

    def wait(self, request: Request, whole: bool) -> RequestOutput:
        """Steps until the request has finished or, unless `whole`, has anything new."""
        while True:
            with self.ledger() as ledger:
                if request.finished or (not whole and request.has_news):
                    return request.report()
                ledger.step()

    def close(self) -> None:
        with self._turnstile, self._lock:
            self._ledger = None
