"""Runs an engine on a thread of its own, for callers on event loops. None of their calls waits for a step."""

import asyncio
import logging
import threading
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from queue import SimpleQueue

from braid.config.outputs import Metric, RequestOutput
from braid.errors import BraidError, EngineError
from braid.frontend.request import Request
from braid.frontend.tracker import Ledger

logger = logging.getLogger("braid")

Report = tuple[int, RequestOutput]  # with the request's place among those that were submitted together


class Subscription:
    def __init__(self, requests: Sequence[Request]) -> None:
        self.requests, self.loop = requests, asyncio.get_running_loop()
        self.queue: asyncio.Queue[Report | Exception] = asyncio.Queue()

    async def __aiter__(self) -> AsyncIterator[Report]:
        num_open = len(self.requests)
        while num_open:
            if isinstance(item := await self.queue.get(), Exception):
                raise item
            num_open -= item[1].finished
            yield item


class Runner:
    def __init__(self, ledger: Ledger) -> None:
        self.metrics: list[Metric] = ledger.metrics()  # as of the last step
        self._commands: SimpleQueue[Callable[[Ledger], None] | None] = SimpleQueue()
        self._open: dict[Request, tuple[Subscription, int]] = {}
        self._mail: list[tuple[Subscription, Report | Exception]] = []
        self._touched: list[Request] = []  # since the last mail; the queue may be far longer
        self._lock, self.is_alive = threading.Lock(), True
        self._thread = threading.Thread(target=self._run, args=(ledger,), name="braid-engine", daemon=True)
        self._thread.start()

    def submit(self, requests: Sequence[Request]) -> Subscription:
        subscription = Subscription(requests)

        def add(ledger: Ledger) -> None:
            for index, request in enumerate(requests):
                self._open[request] = subscription, index
                ledger.add(request)

        with self._lock:
            if not self.is_alive:
                raise EngineError("the engine is closed")
            self._commands.put(add)
        return subscription

    def abort(self, requests: Sequence[Request]) -> None:
        def abort(ledger: Ledger) -> None:
            for request in filter(self._open.__contains__, requests):
                ledger.abort(request)
                self._touched.append(request)

        self._commands.put(abort)

    def reset_prefix_cache(self) -> None:
        """Takes effect before any later request."""
        self._commands.put(lambda ledger: ledger.engine.reset_prefix_cache())

    def close(self) -> None:
        """Requests that are still running fail."""
        with self._lock:
            self.is_alive = False
            self._commands.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self, ledger: Ledger) -> None:
        try:
            while self._obey(ledger):
                self._publish(ledger)  # aborts, and the gauges of what has just arrived
                if not self._open and not ledger.engine.has_work:
                    continue
                try:
                    self._touched += ledger.step()
                except EngineError as error:  # its ranks are gone
                    self._fail(ledger, str(error))
                except Exception:
                    logger.exception("a step failed; its requests end with an error")
                    self._fail(ledger, "the engine failed in a step; the server's log has the cause")
                self._publish(ledger)
        finally:
            with self._lock:
                self.is_alive = False
            while not self._commands.empty():
                self._obey(ledger)
            self._fail(ledger, "the engine has shut down")
            self._publish(ledger)

    def _obey(self, ledger: Ledger) -> bool:
        """Waits while there is nothing to do. False when it is time to stop."""
        is_first = True
        while (is_first and not self._open and not ledger.engine.has_work) or not self._commands.empty():
            if (command := self._commands.get()) is None:
                return False
            command(ledger)
            is_first = False
        return True

    def _fail(self, ledger: Ledger, message: str) -> None:
        failed, self._open = self._open, {}
        self._mail += [(subscription, EngineError(message)) for subscription, _ in failed.values()]
        for request in failed:
            ledger.abort(request)

    def _publish(self, ledger: Ledger) -> None:
        touched, self._touched = self._touched, []
        for request in touched:
            if request in self._open and request.has_news:
                subscription, index = self._open[request]
                try:
                    self._mail.append((subscription, (index, request.report())))
                except BraidError as error:
                    self._mail.append((subscription, error))
                    ledger.abort(request)
                if request.finished:
                    del self._open[request]
        self.metrics, mail, self._mail = ledger.metrics(), self._mail, []
        by_loop = defaultdict(list)
        for subscription, item in mail:
            by_loop[subscription.loop].append((subscription, item))
        for loop, items in by_loop.items():
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(_deliver, items)


def _deliver(items: list[tuple[Subscription, Report | Exception]]) -> None:
    for subscription, item in items:
        subscription.queue.put_nowait(item)
