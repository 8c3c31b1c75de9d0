"""One replica's ranks, as an engine's executor."""

from collections.abc import Callable

from braid.core.batch import Batch, Unit
from braid.core.draw import Draw, Sample
from braid.ops.sharding import RankLayout
from braid.runtime.ranks.balancer import Balancer
from braid.runtime.ranks.group import Ranks
from braid.runtime.ranks.rank import Rank


class ReplicaExecutor:
    """Sends each batch to all ranks of one replica. The first rank of the last stage samples."""

    def __init__(self, ranks: Ranks, layout: RankLayout, replica: int, balancer: Balancer | None) -> None:
        self._ranks = ranks
        self._balancer = balancer
        first_stage = layout.ranks(replica, stage=0)
        self._last_stage = layout.ranks(replica, stage=layout.pipeline_size - 1)
        self._earlier_stages = range(first_stage.start, self._last_stage.start)

    def submit(self, batch: Batch, draws: list[Draw]) -> Callable[[], list[Sample]]:
        """Starts a batch on all stages but the last, and returns a function that finishes it.

        The last stage hears of a batch only when its result is wanted. Until then it is free to draft for others.
        """
        earlier = [self._ranks.call(rank, Rank.step, batch, []) for rank in self._earlier_stages]

        def finish() -> list[Sample]:
            last = [self._ranks.call(rank, Rank.step, batch, self._draws_for(rank, draws)) for rank in self._last_stage]
            results = self._ranks.results(last + earlier)
            if self._balancer:
                self._balancer.record([result.loads for result in results])
            return results[0].samples

        return finish

    def draft(self, module: int, batch: Batch, draws: list[Draw]) -> list[Sample]:
        """Runs one module of the draft head, which the last stage holds."""
        calls = [
            self._ranks.call(rank, Rank.draft, module, batch, self._draws_for(rank, draws)) for rank in self._last_stage
        ]
        return self._ranks.results(calls)[0]

    def discard(self, units: list[tuple[Unit, int]]) -> None:
        """Has every rank free these units before its next batch, and does not wait for that."""
        for rank in (*self._earlier_stages, *self._last_stage):
            self._ranks.call(rank, Rank.discard, list(units))

    def _draws_for(self, rank: int, draws: list[Draw]) -> list[Draw]:
        return draws if rank == self._last_stage.start else []
