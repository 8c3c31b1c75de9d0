"""Ranks as their driver sees them: objects elsewhere, whose methods run in the order in which they were called."""

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Any

from braid.errors import BraidError, EngineError


@dataclass(frozen=True)
class Seat:
    """What a launcher tells a rank."""

    rank: int
    host: str  # the same for ranks that share cores and memory
    local_rank: int
    local_size: int
    gpu: int  # among those that it sees
    address: str  # to listen on
    open_store: Callable[[], Any]  # a torch.distributed.Store, where the ranks find each other


def settle_in(kind: Callable[[], Any], rank: int, level: int) -> Any:
    """Makes this process a rank. Only the first logs at the driver's level, since the others would say the same."""
    logging.basicConfig(format="%(name)s: %(message)s")
    logging.getLogger("braid").setLevel(logging.ERROR if rank else level)
    return kind()


class Ranks(ABC):
    """Collectives cannot go on without a member, so the first failure of any rank ends them all."""

    seats: list[Seat]

    def __init__(self) -> None:
        self._failure: Future[Exception] = Future()
        self._ending = threading.RLock()

    @abstractmethod
    def _post(self, rank: int, method: str, arguments: tuple[Any, ...]) -> Future[Any]:
        """If the call fails, this need never finish, but `_fail` must be called."""

    @abstractmethod
    def _end(self) -> None:
        """Kills the ranks."""

    @property
    def failure(self) -> Exception | None:
        return self._failure.result() if self._failure.done() else None

    def on_end(self, callback: Callable[[], None]) -> None:
        self._failure.add_done_callback(lambda _: callback())

    def call(self, rank: int, method: str, *arguments: Any) -> Future[Any]:
        return Future() if self.failure else self._post(rank, method, arguments)

    def results(self, calls: Iterable[Future[Any]]) -> list[Any]:
        results = []
        for call in list(calls):
            if not call.done():
                wait([call, self._failure], return_when=FIRST_COMPLETED)
            if failure := self.failure:
                with self._ending:  # once they are gone
                    raise (BraidError if isinstance(failure, BraidError) else EngineError)(str(failure))
            results.append(call.result())
        return results

    def close(self) -> None:
        self._fail(EngineError("the engine is closed"))

    def _fail(self, error: Exception) -> None:
        with self._ending:
            if not self.failure:
                self._failure.set_result(error)
                self._end()

    def _report(self, rank: int, error: Exception) -> None:
        if isinstance(error, BraidError):
            return self._fail(error)
        self._fail(EngineError(f"rank {rank} failed, so all ranks were stopped: {type(error).__name__}: {error}"))
