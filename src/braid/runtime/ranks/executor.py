"""One replica's ranks, as an engine's executor."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from braid.core.batch import Batch, Unit
from braid.core.draw import Draw, Sample
from braid.ops.sharding import RankLayout
from braid.runtime.ranks.balancer import Balancer
from braid.runtime.ranks.group import Ranks


class ReplicaExecutor:
    def __init__(self, ranks: Ranks, layout: RankLayout, replica: int, balancer: Balancer | None) -> None:
        self._ranks, self._balancer = ranks, balancer
        self._last = layout.ranks(replica, layout.pipeline_size - 1)
        self._earlier = range(layout.ranks(replica, 0).start, self._last.start)

    def submit(self, batch: Batch, draws: list[Draw]) -> Callable[[], list[Sample]]:
        """The last stage hears of a batch only when its result is wanted. Until then it is free to draft for others."""
        calls = [self._ranks.call(rank, "step", batch, []) for rank in self._earlier]

        def finish() -> list[Sample]:
            replies = self._ranks.results(self._call_last("step", batch, draws=draws) + calls)
            if self._balancer:
                self._balancer.record([loads for _, loads in replies])
            return list(replies[0][0])

        return finish

    def draft(self, stage: int, batch: Batch, draws: list[Draw]) -> list[Sample]:
        return list(self._ranks.results(self._call_last("draft", stage, batch, draws=draws))[0])

    def discard(self, units: list[tuple[Unit, int]]) -> None:
        for rank in (*self._earlier, *self._last):
            self._ranks.call(rank, "discard", list(units))

    def _call_last(self, method: str, *arguments: Any, draws: list[Draw]) -> list[Future[Any]]:
        """The first of its ranks samples."""
        return [self._ranks.call(rank, method, *arguments, draws * (rank == self._last[0])) for rank in self._last]
