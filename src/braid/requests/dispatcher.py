"""Shares one engine among callers. There is no engine thread: whoever waits for a result takes the next step."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from braid.engine import Engine, Sequence
from braid.errors import BraidError
from braid.outputs import RequestOutput
from braid.requests.request import Choice, Request


class Dispatcher:
    def __init__(self, engine: Engine) -> None:
        self._engine: Engine | None = engine
        self._choices: dict[Sequence, Choice] = {}  # the unfinished ones, oldest first
        self._abandoned: deque[Request] = deque()
        self._lock, self._turnstile = threading.Lock(), threading.Lock()

    @contextmanager
    def engine(self) -> Iterator[Engine]:
        """The engine, between two steps."""
        with self._turnstile:  # or a thread that steps in a loop would win the lock back every time
            self._lock.acquire()
        try:
            if self._engine is None:
                raise BraidError("this LLM is closed")
            while self._abandoned:
                for choice in self._abandoned.popleft().choices:
                    self._engine.finish(choice.sequence, "abort")
                    self._choices.pop(choice.sequence, None)
            yield self._engine
        finally:
            self._lock.release()

    @contextmanager
    def running(self, requests: Iterable[Request]) -> Iterator[None]:
        """Queues the requests, and aborts what is left of them at the end."""
        try:
            with self.engine() as engine:
                for choice in (choice for request in requests for choice in request.choices):
                    self._choices[choice.sequence] = choice
                    engine.add(choice.sequence)
            yield
        finally:
            # Left for the lock's next holder: the collector may close a stream in the middle of a step.
            self._abandoned.extend(request for request in requests if not request.finished)

    def wait(self, request: Request, whole: bool) -> RequestOutput:
        """Steps until the request has finished or, unless `whole`, has anything new."""
        while True:
            with self.engine() as engine:
                if request.finished or (not whole and request.has_news):
                    return request.report()
                try:
                    self._read(engine, engine.step())
                except BaseException:
                    # Ctrl-C can land between any two lines of bookkeeping, so trust only the tokens.
                    engine.scheduler.restart([each for each in self._choices if not each.finish_reason])
                    self._read(engine, list(self._choices))
                    raise

    def _read(self, engine: Engine, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            choice = self._choices[sequence]
            choice.read()
            if choice.finish_reason:
                engine.finish(sequence, choice.finish_reason)
                del self._choices[sequence]

    def close(self) -> None:
        with self._turnstile, self._lock:
            self._engine = None
            self._choices.clear()
