"""What runs the engine's batches. All arguments are plain data."""

from typing import Protocol

from braid.batch import Batch, Unit
from braid.sampling import Draw, Sample


class Executor(Protocol):
    def execute(self, batch: Batch, draws: list[Draw]) -> list[Sample]:
        """Runs the model, and makes one draw for each logit row."""

    def draft(self, stage: int, batch: Batch, draws: list[Draw]) -> list[Sample]:
        """The same with one stage of the draft head."""

    def discard(self, units: list[tuple[Unit, int]]) -> None:
        """Frees the memory of these units of the cache, whose contents are no longer needed."""
