"""One rank: a model on a backend. On its own, it is the engine's executor."""

from typing import Any

from braid.backends import Backend
from braid.batch import Batch
from braid.layers.decoder import Decoder
from braid.sampling import Draw, Sample


class Worker:
    def __init__(self, model: Decoder, backend: Backend[Any], num_pages: int) -> None:
        self.backend = backend
        backend.allocate(model.states, num_pages)
        self.forward = backend.compile(model)

    def execute(self, batch: Batch, draws: list[Draw]) -> list[Sample]:
        return self.backend.sample(self.forward(batch), draws)
