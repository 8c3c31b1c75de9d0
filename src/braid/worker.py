"""One rank: a model on a backend. On its own, it is the engine's executor."""

from collections.abc import Sequence
from typing import Any

from braid.backends import Backend
from braid.batch import Batch, Unit
from braid.layers.decoder import Decoder
from braid.sampling import Draw, Sample


class Worker:
    def __init__(self, model: Decoder, backend: Backend[Any], unit_counts: Sequence[int]) -> None:
        self.backend = backend
        backend.allocate(model.states, unit_counts)
        self.forward = backend.compile(model)
        self.stages = [backend.compile(stage) for stage in (model.draft_head.stages if model.draft_head else ())]

    def execute(self, batch: Batch, draws: list[Draw]) -> list[Sample]:
        return self.backend.sample(self.forward(batch), draws)

    def draft(self, stage: int, batch: Batch, draws: list[Draw]) -> list[Sample]:
        return self.backend.sample(self.stages[stage](batch), draws)

    def discard(self, units: list[tuple[Unit, int]]) -> None:
        for kind, unit in units:
            self.backend.discard(kind, unit)
